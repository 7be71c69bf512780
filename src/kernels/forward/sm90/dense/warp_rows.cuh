// What a consumer warp's 16 rows stand for in a work item, and which keys they see.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// For the block's row `row`, with the head counted from the item's first.
FOVEAL_DEVICE RowPlace place_of_row(const Plan& plan, unsigned row) {
  const int warpgroup = static_cast<int>(row / tile::kWarpgroupRows);
  const int token = static_cast<int>(row % tile::kWarpgroupRows / plan.packed_heads);
  return {.token = token < plan.warpgroup_tokens ? warpgroup * plan.warpgroup_tokens + token
                                                 : plan.block_tokens,
          .head = static_cast<int>(row % tile::kWarpgroupRows % plan.packed_heads)};
}

struct WarpRows {
  const Params& params;
  const Work& work;
  const RowPlace* places;
  const std::uint32_t** mask_rows;
  int warp;  // among the consumers

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp / tile::kWarpgroupWarps; }

  [[nodiscard]] FOVEAL_DEVICE int first_row() const {
    return (warp & (tile::kWarpgroupWarps - 1)) * tile::kWarpRows;
  }

  // Of this thread's row 0 or 1.
  [[nodiscard]] FOVEAL_DEVICE RowPlace place(int thread_row) const {
    const RowPlace own = places[warp * tile::kWarpRows + tile::fragment_row(thread_row)];
    return {own.token, work.first_head + own.head};
  }

  // Other rows hold padding, a neighbour's queries, or nothing.
  [[nodiscard]] FOVEAL_DEVICE bool is_live(int thread_row) const {
    return place(thread_row).token < work.live_tokens;
  }

  // Once for each item, since the addresses take more instructions than a tile's bits do.
  FOVEAL_DEVICE void find_mask_rows() const {
    const tile::MaskSummary& summary = params.mask_summary;
    const int lane = tile::lane_index();
    arch::sync_warp();
    if (lane < tile::kWarpRows) {
      const RowPlace own = places[warp * tile::kWarpRows + lane];
      // A row past the item's end is not stored, but needs an address that exists.
      const int token = work.first_token + std::min(own.token, work.tokens - 1);
      mask_rows[warp * tile::kWarpRows + lane] = summary.visible.row(
          work.kv_batch, token / summary.row_tokens, work.first_head + own.head);
    }
    arch::sync_warp();
  }

  // The keys in each row's range if `edge`, less those that the mask hides if `masked`.
  [[nodiscard]] FOVEAL_DEVICE tile::VisibleRows visible(int first_key, bool edge,
                                                        bool masked) const {
    tile::VisibleRows result{{{{~0U, ~0U}}, {{~0U, ~0U}}}};
    if (edge) result = {{in_range(0, first_key), in_range(1, first_key)}};
    if (masked) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        result.rows[row].intersect(mask_rows[warp * tile::kWarpRows + tile::fragment_row(row)],
                                   first_key);
      }
    }
    return result;
  }

  // What turns each row's FP8 scores into real ones.
  FOVEAL_DEVICE void load_input_scales(float (&scales)[tile::kThreadRows]) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      scales[row] =
          work.key_scale * params.problem.q_scale.at(work.sequence_idx, 0, place(row).head);
    }
  }

  FOVEAL_DEVICE void load_alibi_slopes(float (&slopes)[tile::kThreadRows]) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row)
      slopes[row] = params.problem.options.alibi.at(work.sequence_idx, place(row).head);
  }

  // From the position of this thread's row 0 or 1.
  [[nodiscard]] FOVEAL_DEVICE int distance_to(int key, int thread_row) const {
    return key - work.position - place(thread_row).token;
  }

  // Adds the additive mask, which is fp32 or T, and hides the keys outside each row's range.
  template <class T, int Keys>
  FOVEAL_DEVICE void add_bias(tile::Accumulator<Keys>& logits, int first_key) const {
    const void* const bias = params.mask_summary.bias.data;
    if (params.mask_summary.bias.dtype == DType::float32) {
      add_bias(logits, first_key, static_cast<const float*>(bias));
    } else {
      add_bias(logits, first_key, static_cast<const T*>(bias));
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE tile::VisibleColumns in_range(int thread_row, int first_key) const {
    const int token = place(thread_row).token;
    const int begin = std::max(work.key_begin, work.window_begin + token) - first_key;
    const int end = std::min(work.key_end, work.window_end + token) - first_key;
    return tile::VisibleColumns::between(begin, token < work.live_tokens ? end : 0);
  }

  template <int Keys, class Bias>
  FOVEAL_DEVICE void add_bias(tile::Accumulator<Keys>& logits, int first_key,
                              const Bias* data) const {
    const ElementMask& bias = params.mask_summary.bias;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const RowPlace at = place(row);
      const std::int64_t offset =
          bias.strides.offset(work.q_batch, work.first_token + at.token, at.head) +
          first_key * bias.key_stride;
      tile::add_bias(logits, row, in_range(row, first_key), data + offset);
    }
  }
};

}  // namespace foveal::gpu::dense
