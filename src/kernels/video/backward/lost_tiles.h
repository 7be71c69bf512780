#pragma once

#include <cstdint>

#include "core/backward_problem.h"
#include "kernels/common/route.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::video {

// Runs the fine stage again for the query tiles whose output the coarse term has drowned, and
// corrects their terms. `counts` is `Branches::lost_counts`.
void redo_lost_tiles(const BackwardProblem& fine, const std::int32_t* counts, const RowTerms& terms,
                     const Call& call);

}  // namespace foveal::gpu::video
