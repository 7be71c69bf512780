// Rows whose LSE is too large to hold the log of their sum: under a bias of -1e9, say, or with huge
// queries and keys. A backward pass finds such a row's maximum and sum again, from the very logits
// that it then weighs, and keeps the two apart.
//
// The functions are always inlined, since the CPU's code for each instruction set calls them.
#pragma once

#include "foveal/tensor.h"

namespace foveal {

// Up to this size, an LSE's rounding costs at most a quarter of what a gradient may err by.
[[gnu::always_inline]] constexpr float largest_plain_lse(DType inputs) {
  return inputs == DType::bfloat16 ? 8192.0F : inputs == DType::float16 ? 1024.0F : 64.0F;
}

// An LSE as the sum of two numbers. A weight is exp((logit - maximum) - log_sum).
struct SplitLse {
  float maximum;
  float log_sum;
};

// What the backward pass measured of a row, over the call's keys and the sink.
struct MeasuredRow {
  SplitLse own;
  float score_size;  // bounds a visible score's terms, and so its rounding
  int head_dim;
};

struct RowDivisor {
  float log_sum;  // goes with the row's own maximum
  bool is_whole;  // no other keys have any weight
};

// The forward pass may have summed a score's terms in another order.
[[gnu::always_inline]] constexpr float score_rounding(const MeasuredRow& row) {
  return row.score_size * 0x1p-25F * static_cast<float>(row.head_dim);
}

// The LSE may cover more keys than the call's, but only what exceeds its rounding can show that.
[[gnu::always_inline]] constexpr RowDivisor divisor_from_lse(const MeasuredRow& row, float lse) {
  const float gap = lse - row.own.maximum;
  const float rounding = score_rounding(row) + 0x1p-21F * (lse < 0 ? -lse : lse);
  if (gap - row.own.log_sum > rounding) return {gap, false};
  return {row.own.log_sum, true};
}

// From the maximum and the sum over all the keys, which leave no such doubt.
[[gnu::always_inline]] constexpr RowDivisor divisor_from_statistics(const MeasuredRow& row,
                                                                    SplitLse all) {
  const float gap = all.maximum - row.own.maximum;
  if (gap > score_rounding(row)) return {gap + all.log_sum, false};
  if (all.log_sum - row.own.log_sum > 0x1p-18F) return {all.log_sum, false};
  return {row.own.log_sum, true};
}

}  // namespace foveal
