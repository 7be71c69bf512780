// What a consumer warp's 16 rows stand for in a work item, and which keys they see.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "foveal/tensor.h"
#include "kernels/dense/params.h"
#include "kernels/dense/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

struct RowPlace {
  int token;  // within the item; past its end for a row that packing leaves unused
  int head;
};

struct WarpRows {
  const Params& params;
  const Work& work;
  int warp;  // among the consumers

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp / tile::kWarpgroupWarps; }

  [[nodiscard]] FOVEAL_DEVICE int first_row() const {
    return (warp & (tile::kWarpgroupWarps - 1)) * tile::kWarpRows;
  }

  // Of this thread's row 0 or 1.
  [[nodiscard]] FOVEAL_DEVICE RowPlace place(int thread_row) const {
    const Plan& plan = params.plan;
    const int row = first_row() + tile::fragment_row(thread_row);
    const int token = row * params.packed_heads_reciprocal >> 16;
    return {.token = token < plan.warpgroup_tokens ? warpgroup() * plan.warpgroup_tokens + token
                                                   : plan.block_tokens,
            .head = work.first_head + row - token * plan.packed_heads};
  }

  // Other rows hold padding, a neighbour's queries, or nothing.
  [[nodiscard]] FOVEAL_DEVICE bool is_live(int thread_row) const {
    return place(thread_row).token < work.live_tokens;
  }

  template <class T, int Keys>
  FOVEAL_DEVICE void mask(tile::Accumulator<Keys>& logits, const TileNote& note) const {
    tile::VisibleColumns visible[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int token = place(row).token;
      const int begin = std::max(work.key_begin, work.window_begin + token);
      const int end = token < work.live_tokens ? work.window_end + token : begin;
      visible[row] = tile::VisibleColumns::between(begin - note.first_key, end - note.first_key);
    }
    if ((note.flags & TileNote::kMasked) != 0) [[unlikely]] {
      const DType dtype = params.mask_summary.bias.dtype;
      if (dtype == DType::float32) return add_bias<float>(logits, visible, note.first_key);
      if (dtype != DType::boolean) return add_bias<T>(logits, visible, note.first_key);
      intersect_with_mask(visible, note.first_key);
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) tile::hide(logits, row, visible[row]);
  }

 private:
  FOVEAL_DEVICE void intersect_with_mask(tile::VisibleColumns (&visible)[tile::kThreadRows],
                                         int first_key) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const RowPlace at = place(row);
      // A row past the item's end sees nothing already, but needs an address that exists.
      const int token = work.first_token + std::min(at.token, work.tokens - 1);
      visible[row].intersect(params.mask_summary.visible.row(work.q_batch, token, at.head),
                             first_key);
    }
  }

  template <class Bias, int Keys>
  FOVEAL_DEVICE void add_bias(tile::Accumulator<Keys>& logits,
                              const tile::VisibleColumns (&visible)[tile::kThreadRows],
                              int first_key) const {
    const ElementMask& bias = params.mask_summary.bias;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const RowPlace at = place(row);
      const std::int64_t offset =
          bias.strides.offset(work.q_batch, work.first_token + at.token, at.head) +
          first_key * bias.key_stride;
      tile::add_bias(logits, row, visible[row], static_cast<const Bias*>(bias.data) + offset);
    }
  }
};

}  // namespace foveal::gpu::dense
