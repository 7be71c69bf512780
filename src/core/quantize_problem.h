// A call of `quantize`, after validation.
#pragma once

#include "core/half.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

// The least normal number, so that zeros can be divided by it.
inline constexpr float kSmallestScale = 0x1p-126F;

// For numbers whose largest finite magnitude is `largest`.
constexpr float fp8_scale_for(float largest, DType dtype) {
  const float scale = largest / (dtype == E4M3::kDType ? E4M3::kLargest : E5M2::kLargest);
  return scale > kSmallestScale ? scale : kSmallestScale;
}

// out = x / scale (an fp32 division), rounded to the nearest FP8 number. Too large a quotient gives
// the largest, and an x that is not finite gives NaN.
struct QuantizeProblem {
  Device device{};
  RowsShape shape{};
  Rows x{};  // fp32, fp16 or bf16
  Rows out{};
  RowScalars scale{};  // an axis whose entries share a scale has stride 0; so has `token`, if found
  bool finds_scale = false;
};

}  // namespace foveal
