#pragma once

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/common/target.h"

namespace foveal::gpu::video {

void launch_backward(const VideoBackwardProblem& problem, const Target& target,
                     const Context& context);

}  // namespace foveal::gpu::video
