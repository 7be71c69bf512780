// The maxima and the sums of rows whose LSE is large; see core/large_lse.h.
#pragma once

#include "core/arithmetic.h"
#include "core/large_lse.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

inline float norm_of(const float* row, int width) {
  Floats squares{};
  for (int at = 0; at < width; at += kLanes) squares += load(row + at) * load(row + at);
  return __builtin_sqrtf(across_lanes(squares, [](Floats a, Floats b) { return a + b; })[0]);
}

// For a vector of rows.
class RowMeasure {
 public:
  void start(Floats sinks) {
    maximum_ = sinks;
    sum_ = __builtin_convertvector(sinks == -kInfinity ? Floats{} : splat(1), Doubles);
    weighted_sum_ = Doubles{};
    longest_key_ = Floats{};
  }

  // The vector's numbers for a key are at [key][place]. `d_weights` holds d_out . v.
  template <int kPitch>
  void add(const Floats (*logits)[kPitch], const Floats (*d_weights)[kPitch], int place,
           const float* key_norms, int keys) {
    const Floats earlier = maximum_;
    for (int key = 0; key < keys; ++key) maximum_ = larger(logits[key][place], maximum_);
    const Floats shift = shift_for(maximum_);
    const Doubles factor = __builtin_convertvector(exp_of(earlier - shift), Doubles);
    sum_ *= factor;
    weighted_sum_ *= factor;
    for (int key = 0; key < keys; ++key) {
      const Floats logit = logits[key][place];
      const Floats weight = exp_of(logit - shift);
      sum_ += __builtin_convertvector(weight, Doubles);
      weighted_sum_ +=
          __builtin_convertvector(weighted<true>(weight, d_weights[key][place]), Doubles);
      longest_key_ =
          logit == -kInfinity ? longest_key_ : larger(splat(key_norms[key]), longest_key_);
    }
  }

  // `query_norm` includes the scale.
  [[nodiscard]] MeasuredRow row(int lane, float query_norm, int head_dim) const {
    return {{maximum_[lane], static_cast<float>(__builtin_log(sum_[lane]))},
            query_norm * longest_key_[lane],
            head_dim};
  }

  // d_out . out, if these keys are all.
  [[nodiscard]] float output_product(int lane) const {
    return static_cast<float>(weighted_sum_[lane] / sum_[lane]);
  }

 private:
  Floats maximum_;
  Floats longest_key_;
  Doubles sum_;
  Doubles weighted_sum_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
