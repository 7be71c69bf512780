#pragma once

#include <limits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/nan_max.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu {

// A finite LSE stays finite, since an infinite one marks an idle row. NaN stays too.
FOVEAL_DEVICE float in_base_2(float lse) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  const float product = arch::max_or_nan(arch::rounded_product(lse, kLog2E), -kLargest);
  return product == kInfinity && lse != kInfinity ? kLargest : product;
}

// The terms for a d_out that was divided by `lift`, a power of two.
FOVEAL_DEVICE RowTerm lifted(const RowTerm& term, float lift) {
  if (lift == 1) return term;
  return {term.lse2 - arch::log2(lift), term.delta / lift};
}

}  // namespace foveal::gpu
