#pragma once

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::backward::sm90 {

// Dense, or in blocks that are whole tiles.
bool suits(const BackwardProblem& problem);

// As `run_passes`.
void launch(const BackwardProblem& problem, const RowTerms& terms, int num_sms,
            const Context& context);

}  // namespace foveal::gpu::backward::sm90
