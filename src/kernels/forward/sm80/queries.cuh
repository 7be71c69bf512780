// What a warp's rows stand for, and how their queries reach shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/dropout.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm80/loader.cuh"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/forward/sm80/work.cuh"
#include "tile/dequantize.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

// A row that is not live has a query of zeros, and sees what the last live row sees. That keeps it
// off the slow path, and its result is dropped.
FOVEAL_DEVICE int seeing_token(const Params& params, const Work& work, int row) {
  return std::min(row / params.plan.packed_heads, work.live_tokens - 1);
}

// A row of the warp, by default the one that has this lane's number.
template <class S>
struct LaneRow {
  int row;  // in the item
  int token;
  int head;
  bool exists;
  bool live;

  FOVEAL_DEVICE LaneRow(const Params& params, const Work& work, int warp,
                        int lane = tile::lane_index())
      : row(warp * S::kWarpRows + lane % S::kWarpRows),
        head(work.first_head + row % params.plan.packed_heads) {
    const int index = row / params.plan.packed_heads;
    const int slot = work.first_slot + index;
    token = params.raster.volume > 0 ? work.box.token(slot) : work.box.first_token + slot;
    exists = index < work.tokens && lane < S::kWarpRows;
    live = exists && index < work.live_tokens;
  }

  [[nodiscard]] FOVEAL_DEVICE char* address(const Rows& rows, int batch) const {
    return static_cast<char*>(rows.data) +
           rows.strides.offset(batch, token, head) * size_of(rows.dtype);
  }

  // Starts to copy the live rows into the warp's tile.
  FOVEAL_DEVICE void load(typename S::QTile& target, const Rows& rows, int batch, int width) const {
    RowCopier<2 * S::kHeadDim, S::kWarpRows>{}.template gather<S::kWarpRows>(
        &target, live ? address(rows, batch) : nullptr, width * size_of(rows.dtype));
    arch::commit_copies();
  }
};

// The item has live tokens.
template <class S>
FOVEAL_DEVICE const void* find_mask_row(const Params& params, const Work& work,
                                        const LaneRow<S>& own) {
  const int slot = work.first_slot + seeing_token(params, work, own.row);
  if (params.walk == Walk::kLists)
    return params.lists.inner + work.list_start * params.lists.inner_rows + slot;
  const ElementMask& bias = params.mask.bias;
  if (bias.data == nullptr)
    return params.mask.visible.row(work.q_batch, slot / params.mask.row_tokens, own.head);
  return static_cast<const char*>(bias.data) +
         bias.strides.offset(work.q_batch, slot, own.head) * size_of(bias.dtype);
}

template <class S>
FOVEAL_DEVICE void share_dropout_words(const Params& params, S& shared, const LaneRow<S>& own) {
  const DropoutSeed seed = params.problem.dropout.seed();
  const Work& work = shared.work;
  const int query = own.token - params.problem.rows_of(work.sequence_idx).first;
  if (tile::lane_index() < S::kWarpRows)
    shared.row_words[own.row] = seed.queries(work.sequence_idx, own.head)[query];
  if (arch::thread_index() == 0) shared.key_words = seed.keys();
}

// From bf16 to fp16, in place. Returns the gain, with which that is exact down to 2^-31 of the
// row's largest element.
template <class Tile>
FOVEAL_DEVICE float narrow_exponents(Tile& queries, int row) {
  constexpr int kChunks = Tile::kPanels * tile::kPanelChunks;
  float largest = 0;
#pragma unroll 2
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const arch::Bytes16 bits = *queries.chunk(row, chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      largest = arch::max(largest, arch::abs(tile::unpack<BFloat16>(bits.words[i / 2], i % 2)));
  }
  const float gain = tile::gain_for(largest);
#pragma unroll 2
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    arch::Bytes16 bits = *queries.chunk(row, chunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bits.words[i] = arch::pack<Half>(tile::unpack<BFloat16>(bits.words[i], 0) * gain,
                                       tile::unpack<BFloat16>(bits.words[i], 1) * gain);
    }
    *queries.chunk(row, chunk) = bits;
  }
  return gain;
}

// From T to fp16, in place and in order.
template <class T, class Tile>
FOVEAL_DEVICE void dequantize_row(Tile& queries, int row) {
#pragma unroll 2
  for (int step = Tile::kPanels * tile::kPanelChunks / 2 - 1; step >= 0; --step) {
    const arch::Bytes16 bits = *queries.chunk(row, step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      arch::Bytes16 wide;
      tile::dequantize<T, 0x3210>(bits.words[2 * half], wide.words[0], wide.words[1]);
      tile::dequantize<T, 0x3210>(bits.words[2 * half + 1], wide.words[2], wide.words[3]);
      *queries.chunk(row, 2 * step + half) = wide;
    }
  }
}

// Into fp16 in the order of products.cuh, for keys that the loop dequantizes.
template <class S>
FOVEAL_DEVICE void interleave_row(typename S::QTile& queries, int row, DType dtype) {
#pragma unroll 2
  for (int step = S::kHeadDim / 16 - 1; step >= 0; --step) {
    arch::Bytes16 low;
    arch::Bytes16 high;
    if (is_fp8(dtype)) {
      const arch::Bytes16 bits = *queries.chunk(row, step);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        tile::dequantize<typename S::Element, 0x3210>(bits.words[i], low.words[i], high.words[i]);
    } else {
      const arch::Bytes16 bits[2] = {*queries.chunk(row, 2 * step),
                                     *queries.chunk(row, 2 * step + 1)};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        low.words[i] = bits[i / 2].words[i % 2 * 2];
        high.words[i] = bits[i / 2].words[i % 2 * 2 + 1];
      }
    }
    *queries.chunk(row, 2 * step) = low;
    *queries.chunk(row, 2 * step + 1) = high;
  }
}

// For FP8 keys, each lane turns its row of Q into fp16. The queries have landed. They are of the
// keys' type, or 16-bit if the keys are a cache's.
template <class S>
FOVEAL_DEVICE void match_fp8_keys(const Params& params, S& shared, const LaneRow<S>& own,
                                  int warp) {
  const AttentionProblem& problem = params.problem;
  const Work& work = shared.work;
  auto& queries = shared.queries(warp);
  const int row = tile::lane_index();
  if (row >= S::kWarpRows) return;
  float scale = problem.q_scale.at(work.sequence_idx, 0, own.head);
  if (!params.pages.scales_vary) scale *= problem.k_scale.at(work.sequence_idx, 0, work.kv_head);
  if constexpr (S::kDequantized) {
    problem.q.dtype == E4M3::kDType ? dequantize_row<E4M3>(queries, row)
                                    : dequantize_row<E5M2>(queries, row);
  } else {
    if (problem.q.dtype == DType::bfloat16)
      scale *= tile::inverse_of(narrow_exponents(queries, row));
    interleave_row<S>(queries, row, problem.q.dtype);
  }
  shared.row_scales[own.row] = scale;
}

}  // namespace foveal::gpu::forward::sm80
