#pragma once

#include "core/backward_problem.h"

namespace foveal::cpu {

// Writes the problem's d_mask.
void find_mask_gradient(const BackwardProblem& problem);

}  // namespace foveal::cpu
