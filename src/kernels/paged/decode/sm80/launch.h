#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::paged::decode::sm80 {

// Serves the requests that have at most `short_rows` rows, and the padding rows. The rows of q and
// of the output are aligned to 16 bytes.
void launch(const PagedProblem& problem, int short_rows, int num_sms, const audit::Log& log,
            const Context& context);

}  // namespace foveal::gpu::paged::decode::sm80
