// From the dot product of the means of two video tiles to their coarse score.
#pragma once

#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/common/score_scale.h"
#include "tile/fragments.cuh"

namespace foveal::gpu {

// Divides a 16-bit number by sqrt(head_dim) in two instructions. The result rounds to 16 bits as
// the fp32 quotient does, which in fp16 a plain product with the reciprocal does not.
FOVEAL_DEVICE float scaled(float dot, ScoreScale scale) {
  return arch::fma(dot, scale.high, dot * scale.low);
}

// Rounds as T does, but where fp16 would overflow it keeps fp16's precision.
template <class T>
FOVEAL_DEVICE float rounded_without_overflow(float x) {
  const bool large = std::is_same_v<T, Half> && arch::abs(x) >= 0x1p15F;
  return tile::unpack<T>(arch::pack<T>(large ? x * 0x1p-26F : x, 0), 0) * (large ? 0x1p26F : 1);
}

template <class T>
FOVEAL_DEVICE float coarse_score(float dot, ScoreScale scale) {
  return rounded_without_overflow<T>(scaled(rounded_without_overflow<T>(dot), scale));
}

}  // namespace foveal::gpu
