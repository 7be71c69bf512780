// A call of `quantize`, after validation.
#pragma once

#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

inline constexpr float kSmallestScale = 1e-6F;

// out = x / scale (an fp32 division), rounded to the nearest FP8 number; too large a quotient gives
// the largest, and NaN stays NaN. A scale that is to be found is the largest finite |x| that shares
// it, over the type's largest number, and at least kSmallestScale.
struct QuantizeProblem {
  Device device{};
  RowsShape shape{};
  Rows x{};  // fp32, fp16 or bf16
  Rows out{};
  RowScalars scale{};  // an axis whose entries share a scale has stride 0; so has `token`, if found
  bool finds_scale = false;
};

}  // namespace foveal
