// Rounds a warp's partial results, and stores them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/min_magnitudes.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/paged/topk_prefill/block_softmax.cuh"
#include "kernels/paged/topk_prefill/partials.cuh"
#include "kernels/paged/topk_prefill/partials.h"
#include "tile/dequantize.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill {

// All lanes call these two, which look at the whole row.
template <int HeadDim>
FOVEAL_DEVICE float largest_magnitude(const tile::Accumulator<HeadDim>& values, int row) {
  float sides[2] = {arch::abs(values.at(row, 0, 0)), arch::abs(values.at(row, 0, 1))};
#pragma unroll
  for (int i = 2; i < HeadDim / 4; ++i) {
    sides[i % 2] = arch::max(sides[i % 2], arch::abs(values.at(row, i / 2, i % 2)));
  }
  return tile::max_over_lanes<tile::kRowLanes>(arch::max(sides[0], sides[1]));
}

// Whether some number would keep fewer bits in fp16, after the gain, than in bf16.
template <int HeadDim>
FOVEAL_DEVICE bool needs_bfloat16(const tile::Accumulator<HeadDim>& values, int row, float gain) {
  const float least = 0x1p-17F * tile::inverse_of(gain);
  bool found = false;
#pragma unroll
  for (int i = 0; i < HeadDim / 4; ++i) {
    const float magnitude = arch::abs(values.at(row, i / 2, i % 2));
    found |= magnitude > 0 && magnitude < least;
  }
  const int first_lane = tile::lane_index() & -tile::kRowLanes;
  return (arch::ballot(found) >> first_lane & ((1U << tile::kRowLanes) - 1)) != 0;
}

// Each band of 16 rows has a softmax, and its weights' product with the values. T is q's type.
// The warp's rows are the partial results from `first`; those from `end` on are not stored.
template <class T, int HeadDim, int Bands>
FOVEAL_DEVICE void store_partials(const BlockSoftmax* softmax,
                                  const tile::Accumulator<HeadDim>* output, void* partials,
                                  int first, int end) {
  using Result = Partial<HeadDim>;
  constexpr int kRows = Bands * tile::kThreadRows;
  constexpr std::uint32_t kHalfExponent = 0x7C00;
  // The thread's rows have the same place in neighbouring groups.
  const unsigned own = first + tile::fragment_row(0);
  auto* const groups = static_cast<typename Result::Group*>(partials) + own / kGroupRows;
  const auto store = [&](const Result& result, int row) {
    if (first + tile::fragment_row(row) < end) result.store(groups[row], own % kGroupRows);
  };

  float gains[kRows];
  PartialScale scales[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float largest = largest_magnitude(output[row / 2], row % 2);
    gains[row] = tile::gain_for(largest);
    scales[row] = softmax[row / 2].partial_scale(row % 2);
    // An infinity leaves the other channels no bits, so it turns the whole row into NaN.
    scales[row].factor = arch::fma(largest, 0, scales[row].factor);
  }

  std::uint32_t least = kHalfExponent << 16 | kHalfExponent;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    Result result{{}, {scales[row].level, scales[row].factor * tile::inverse_of(gains[row])}};
    result.template round<Half>(output[row / 2], row % 2, gains[row]);
    store(result, row);
#pragma unroll
    for (int index = 0; index < Result::kPairs; ++index) {
      least = arch::min_magnitudes(least, result.pair(index));
    }
  }

  // The vote only saves the search. Each row's form depends on its own numbers alone.
  const bool has_subnormal = (least & kHalfExponent) == 0 || (least & kHalfExponent << 16) == 0;
  if (std::is_same_v<T, BFloat16> && arch::any_lane(has_subnormal)) [[unlikely]] {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!needs_bfloat16(output[row / 2], row % 2, gains[row])) continue;
      Result result{{}, {scales[row].level, -scales[row].factor}};
      result.template round<BFloat16>(output[row / 2], row % 2, 1);
      store(result, row);
    }
  }
}

}  // namespace foveal::gpu::paged::topk_prefill
