#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "tile/dequantize.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// Turns queries whose bits are bf16 into fp16, to meet an FP8 cache. Each row gets a gain, whose
// inverse goes into its `scales`. That is exact down to 2^-31 of the row's largest element.
template <class T, int Columns>
FOVEAL_DEVICE void fit_to_half(Operand<T, Columns>& queries, float (&scales)[kThreadRows]) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const auto element = [&](int group, int side) {
      return unpack<BFloat16>(queries.steps[group / 2][2 * (group % 2) + row], side);
    };
    float largest = 0;
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      largest =
          arch::max(largest, arch::max(arch::abs(element(group, 0)), arch::abs(element(group, 1))));
    }
    const float gain = gain_for(max_over_lanes<kRowLanes>(largest));
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group)
      queries.set(row, group, element(group, 0) * gain, element(group, 1) * gain);
    scales[row] *= inverse_of(gain);
  }
}

}  // namespace foveal::tile
