// A call of `merge`, after validation.
#pragma once

#include <cstdint>
#include <span>

#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

// `count` states at regular distances in memory. A state whose row_max is infinite (of either
// sign) or whose weight is zero is skipped, so its acc may hold NaN.
struct StateStack {
  Rows acc{};
  RowScalars row_max{};
  RowScalars row_sum{};  // if absent, every sum is 1
  int count = 1;
  std::int64_t acc_stride = 0;
  std::int64_t row_max_stride = 0;
  std::int64_t row_sum_stride = 0;
};

// A sink joins as one more state, with acc 0, row_max the logit and row_sum 1.
struct MergeProblem {
  Device device{};
  RowsShape shape{};
  std::span<const StateStack> stacks{};
  FloatVector sinks{};
  SoftmaxOutputs outputs{};
};

}  // namespace foveal
