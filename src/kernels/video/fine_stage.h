// What Video Sparse Attention leaves for a block-sparse kernel to do.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"

namespace foveal::gpu::video {

// Queues the coarse stage. It throws unless the caller's kernel `fits` the problem's size.
FineStage prepare_fine_stage(const VideoProblem& problem, bool fits, const Context& context);

}  // namespace foveal::gpu::video
