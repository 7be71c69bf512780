#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

using VideoShape = std::array<std::int64_t, 3>;  // time, height, width

// Give `grid` for tokens in raster order. Without it they are in tiles already, each padded to the
// tile's volume, and the two size vectors say how many tokens of each are real.
struct VideoSparseAttentionArgs {
  Tensor q;    // [B, Lq, H, D]
  Tensor k;    // [B, Lk, Hkv, D]
  Tensor v;    // as k
  Tensor out;  // as q

  std::optional<VideoShape> grid{};
  VideoShape tile{4, 4, 4};                // of 64, 128 or 256 tokens
  std::optional<Tensor> q_block_sizes{};   // [query tiles]
  std::optional<Tensor> kv_block_sizes{};  // [key tiles]

  // Give one of these two.
  std::optional<std::int64_t> topk{};  // key tiles for each query tile; at most all of them
  std::optional<Tensor> blocks{};      // [B or 1, H or 1, query tiles, any]: the caller's choice

  std::optional<Tensor> gate{};      // of q's type; its axes but the last broadcast to out's
  std::optional<Tensor> selected{};  // receives topk's choice, ascending: int32 [B, H, tiles, topk]
  std::optional<Tensor> lse{};       // receives the fine stage's: fp32 [B, Lq, H]

  // Receives the fine stage's output, as `out`. It spares a backward pass from finding that again.
  std::optional<Tensor> fine{};
};

// out = gate * coarse + fine. Coarse is attention among the tiles' means. Fine is attention over
// the key tiles with the highest coarse scores.
FOVEAL_API void video_sparse_attention(const VideoSparseAttentionArgs& args,
                                       const Context& context = {});

}  // namespace foveal
