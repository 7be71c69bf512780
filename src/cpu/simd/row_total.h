#pragma once

#include "core/arithmetic.h"
#include "core/views.h"
#include "cpu/simd/elements.h"

namespace foveal::cpu::FOVEAL_ISA {

// One output row, as the sum of states over disjoint keys. Both `attention` and `merge` end here.
class RowTotal {
 public:
  void clear(int width) {
    max_ = -kInfinity;
    sum_ = 0;
    width_ = width;
    for (int at = 0; at < width; at += kLanes) store(acc_ + at, Floats{});
  }

  // Makes room for a state with this maximum. A NaN stays.
  void raise_max(float max) {
    if (max <= max_ || __builtin_isnan(max_)) return;
    if (sum_ != 0) {
      const float factor = __builtin_expf(max_ - max);
      sum_ *= factor;
      for (int at = 0; at < width_; at += kLanes) store(acc_ + at, load(acc_ + at) * factor);
    }
    max_ = max;
  }

  static bool is_empty_state(float max, float sum) { return __builtin_isinf(max) || sum == 0; }

  // A null `acc` stands for zeros.
  template <class T>
  void add(const T* acc, float max, float sum) {
    if (is_empty_state(max, sum)) return;
    raise_max(max);
    const float weight = __builtin_expf(max - max_);
    if (weight == 0) return;
    sum_ += weight * sum;
    if (acc == nullptr) return;
    const int width = width_;
    for (int at = 0; at < width; at += kLanes) {
      store(acc_ + at, load(acc_ + at) + weight * load_from_row(acc, at, width));
    }
  }

  // Adds the row's sink, if there is one, and writes every output that is present.
  void finish(const FloatVector& sinks, const SoftmaxOutputs& outputs, RowIndex row) {
    if (sinks.data != nullptr) add<float>(nullptr, element_of(sinks, row.head), 1);

    if (outputs.out.data != nullptr) {
      const float divisor = outputs.row_sum.data != nullptr || sum_ == 0 ? 1 : sum_;
      const int width = width_;
      with_typed(outputs.out.data, outputs.out.dtype, [&](auto* out) {
        out += offset_of(outputs.out.strides, row);
        for (int at = 0; at < width; at += kLanes) {
          store_to_row(out, at, width, load(acc_ + at) / divisor);
        }
      });
    }
    if (outputs.lse.data != nullptr) at(outputs.lse, row) = max_ + __builtin_logf(sum_);
    if (outputs.row_max.data != nullptr) at(outputs.row_max, row) = max_;
    if (outputs.row_sum.data != nullptr) at(outputs.row_sum, row) = sum_;
  }

 private:
  static float& at(const RowScalars& scalars, RowIndex row) {
    return scalars.data[offset_of(scalars.strides, row)];
  }

  alignas(Floats) float acc_[kMaxHeadSize];
  float max_;
  float sum_;
  int width_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
