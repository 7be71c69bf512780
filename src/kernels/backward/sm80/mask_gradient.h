#pragma once

#include "core/backward_problem.h"
#include "kernels/backward/sm80/params.h"
#include "kernels/common/route.h"

namespace foveal::gpu::backward::sm80 {

// Writes the problem's d_mask. It follows the pass over the queries, which refines `terms`.
void launch_mask_gradient(const BackwardProblem& problem, const StreamedTerms& terms,
                          const Call& call);

}  // namespace foveal::gpu::backward::sm80
