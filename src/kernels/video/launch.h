#pragma once

#include "core/backward_problem.h"
#include "core/video_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::video {

// The coarse stage, and then the fine stage by one of its own routes.
extern const Route<VideoProblem> kForward;

// Two ordinary backward passes: a block-sparse one, and a dense one among the tiles' means.
extern const Route<VideoBackwardProblem> kBackward;

}  // namespace foveal::gpu::video
