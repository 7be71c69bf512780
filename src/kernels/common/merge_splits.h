#pragma once

#include "core/merge_problem.h"
#include "foveal/context.h"

namespace foveal::gpu {

// As `launch_merge`, for the one stack that `launch_and_merge` makes.
void launch_split_merge(const MergeProblem& problem, int num_sms, const Context& context);

}  // namespace foveal::gpu
