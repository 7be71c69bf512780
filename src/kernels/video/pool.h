#pragma once

#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/video/means.h"

namespace foveal::gpu::video {

struct Pooled {
  Means means;
  Rows k;  // in tile order: copies of raster input, and otherwise the inputs
  Rows v;
};

// Queues the kernel that reads q, k and v once.
Pooled pool(const VideoProblem& problem, const Context& context);

}  // namespace foveal::gpu::video
