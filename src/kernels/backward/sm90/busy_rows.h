#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::backward::sm90 {

// Queues the kernel that finds them in scratch memory. The batch is not packed.
BusyRows find_busy_rows(const AttentionProblem& problem, const RowTerms& terms,
                        const Context& context);

}  // namespace foveal::gpu::backward::sm90
