// The routes of `delta_rule_backward`.
#pragma once

#include "core/delta_backward_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::delta::backward {

namespace chunked {
extern const Route<DeltaBackwardProblem> kSm80;
extern const Route<DeltaBackwardProblem> kSm90;
}  // namespace chunked

// Token by token, in fp32. It alone takes calls without a sequence or a token.
extern const Route<DeltaBackwardProblem> kRecurrent;

// Runs a route, which writes the sequences' rows and the gradients of the state and the parameters.
// This does the rest: it zeroes the rows that no sequence owns, and audits the offsets.
void launch(const DeltaBackwardProblem& problem, const Call& call);

}  // namespace foveal::gpu::delta::backward
