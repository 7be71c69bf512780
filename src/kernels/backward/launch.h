#pragma once

#include "core/backward_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::backward {

// The pre-pass, and then the passes by one of the routes below.
void launch(const BackwardProblem& problem, const Call& call);

namespace sm90 {
extern const Route<BackwardPasses> kOneTile;
extern const Route<BackwardPasses> kOnePass;
extern const Route<BackwardPasses> kTwoPass;
}  // namespace sm90

namespace sm80 {
extern const Route<BackwardPasses> kSinglePass;
extern const Route<BackwardPasses> kRoute;
// Scores are rounded to the inputs' type, as in video attention's coarse stage.
extern const Route<BackwardPasses> kRoundedScores;

// For a call without queries or without keys, which takes no route.
void clear_mask_gradient(const BackwardProblem& problem, const Call& call);
}  // namespace sm80

}  // namespace foveal::gpu::backward
