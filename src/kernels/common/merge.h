#pragma once

#include "core/merge_problem.h"
#include "foveal/context.h"

namespace foveal::gpu {

// Queues the merge on the current device.
void launch_merge(const MergeProblem& problem, const Context& context);

}  // namespace foveal::gpu
