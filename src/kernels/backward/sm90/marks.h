#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::backward::sm90 {

// Queues the kernel that marks a block pattern's tiles, in scratch memory.
TileMarks mark_tiles(const AttentionProblem& problem, const RowTerms& terms,
                     const Context& context);

}  // namespace foveal::gpu::backward::sm90
