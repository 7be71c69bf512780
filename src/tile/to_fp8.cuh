// How `quantize` and `append_kv` round numbers to FP8.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "foveal/tensor.h"
#include "tile/elements.cuh"

namespace foveal::tile {

// Leads to the FP8 numbers that a division would, with one reciprocal for all the values. A product
// with the rounded reciprocal, corrected once by its exact remainder, is the rounded quotient.
// An infinite value gives NaN, since the conversion would saturate it.
template <int Count>
FOVEAL_DEVICE void divide_for_fp8(float (&values)[Count], float scale) {
  // For these scales, the remainder is exact for every quotient that FP8 can tell from zero.
  const bool moderate = scale >= 0x1p-60F && scale <= 0x1p60F;
  if (Count == 1 || !moderate) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = arch::fma(values[i], 0, values[i] / scale);
    return;
  }
  constexpr float kSaturated = 0x1p20F;  // not corrected, since the estimate may be infinite
  const float reciprocal = 1 / scale;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float estimate = arch::rounded_product(values[i], reciprocal);
    const float excess = arch::fma(estimate, scale, -values[i]);  // with these signs, -0 stays -0
    values[i] = arch::abs(estimate) < kSaturated ? arch::fma(excess, -reciprocal, estimate)
                                                 : arch::fma(values[i], 0, estimate);
  }
}

// values / scale, four to a word. A single value fills its word.
template <int Count>
FOVEAL_DEVICE auto to_fp8(float (&values)[Count], float scale, DType dtype) {
  divide_for_fp8(values, scale);
  Vector<std::uint32_t, ceil_div(Count, 4)> words;
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    const auto at = [&](int offset) { return values[(i + offset) % Count]; };
    words.elements[i / 4] = dtype == E4M3::kDType ? arch::pack<E4M3>(at(0), at(1), at(2), at(3))
                                                  : arch::pack<E5M2>(at(0), at(1), at(2), at(3));
  }
  return words;
}

}  // namespace foveal::tile
