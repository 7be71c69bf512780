#pragma once

#include "core/arithmetic.h"
#include "core/views.h"
#include "cpu/simd/elements.h"

namespace foveal::cpu::FOVEAL_ISA {

// One output row, as the sum of states over disjoint keys. Both `attention` and `merge` end here.
// It sums in fp64, so that any number of states adds no error.
class RowTotal {
 public:
  void clear(int width) {
    max_ = -kInfinity;
    sum_ = 0;
    width_ = width;
    for (int at = 0; at < width; at += kLanes) acc_[at / kLanes] = Doubles{};
  }

  // Makes room for a state with this maximum. A NaN stays.
  void raise_max(float max) {
    if (max <= max_ || __builtin_isnan(max_)) return;
    if (sum_ != 0) {
      const double factor = __builtin_exp(double{max_} - max);
      sum_ *= factor;
      for (int at = 0; at < width_; at += kLanes) acc_[at / kLanes] *= factor;
    }
    max_ = max;
  }

  static bool is_empty_state(float max, float sum) { return __builtin_isinf(max) || sum == 0; }

  // A null `acc` stands for zeros.
  template <class T>
  void add(const T* acc, float max, float sum, float acc_scale = 1) {
    if (is_empty_state(max, sum)) return;
    raise_max(max);
    const double weight = __builtin_expf(max - max_);
    if (weight == 0) return;
    sum_ += weight * sum;
    if (acc == nullptr) return;
    const int width = width_;
    const double factor = weight * acc_scale;
    for (int at = 0; at < width; at += kLanes) {
      acc_[at / kLanes] += factor * __builtin_convertvector(load_from_row(acc, at, width), Doubles);
    }
  }

  // Adds the row's sink, if there is one, and writes every output that is present.
  void finish(const FloatVector& sinks, const SoftmaxOutputs& outputs, RowIndex row) {
    if (sinks.data != nullptr) add<float>(nullptr, element_of(sinks, row.head), 1);

    if (outputs.out.data != nullptr) {
      const double factor = outputs.row_sum.data != nullptr || sum_ == 0 ? 1 : 1 / sum_;
      const int width = width_;
      with_typed(outputs.out.data, outputs.out.dtype, [&](auto* out) {
        out += offset_of(outputs.out.strides, row);
        for (int at = 0; at < width; at += kLanes) {
          store_to_row(out, at, width, __builtin_convertvector(acc_[at / kLanes] * factor, Floats));
        }
      });
    }
    const auto sum = static_cast<float>(sum_);
    if (outputs.lse.data != nullptr) at(outputs.lse, row) = max_ + __builtin_logf(sum);
    if (outputs.row_max.data != nullptr) at(outputs.row_max, row) = max_;
    if (outputs.row_sum.data != nullptr) at(outputs.row_sum, row) = sum;
  }

 private:
  static float& at(const RowScalars& scalars, RowIndex row) {
    return scalars.data[offset_of(scalars.strides, row)];
  }

  Doubles acc_[kMaxHeadSize / kLanes];
  double sum_;
  float max_;
  int width_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
