// The coarse stage of Video Sparse Attention: attention among the tiles' means, and the choice of
// key tiles.
#pragma once

#include "core/block_pattern.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/video/means.h"

namespace foveal::gpu::video {

struct CoarseResults {
  const float* output;  // [B, H, query tiles, head_dim], contiguous
  BlockPattern blocks;  // the problem's, with the chosen lists if it selects
  // Mappable, with tile j's keys from token keys.box(j).tokens_before. Raster input is copied into
  // tile order; padded tiles are the inputs themselves.
  Rows k;
  Rows v;
  Means means;
};

// Queues two kernels. The problem's q, k and v are mappable. `lse`, if wanted, is laid out like
// the output without its last axis.
CoarseResults run_coarse(const VideoProblem& problem, const Context& context, float* lse = nullptr);

}  // namespace foveal::gpu::video
