#pragma once

#include "core/attention_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "kernels/video/means.h"

namespace foveal::gpu::video {

// The coarse branch as a call of `attention` without results. Its tokens are the tiles' means,
// which a kernel puts in rows, and a mask hides the empty key tiles.
AttentionProblem coarse_problem(const VideoProblem& problem, const Means& means,
                                const Context& context);

}  // namespace foveal::gpu::video
