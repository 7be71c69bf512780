#pragma once

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/backward/sm80/params.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::backward::sm80 {

// With `after_hopper` it also sets the alarms, for which it reads the d_q that is there.
StreamedTerms stream_terms(const BackwardProblem& problem, const RowTerms& terms, bool after_hopper,
                           const Context& context);

}  // namespace foveal::gpu::backward::sm80
