// Softmax over a row that arrives a tile at a time.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "tile/fragments.cuh"
#include "tile/logit_scale.h"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// Transforms of a score.
struct Unchanged {
  FOVEAL_DEVICE float operator()(float score) const { return score; }
};

struct Softcap {
  float scale;  // the softmax's scale over the cap; the cap then takes the scale's place

  FOVEAL_DEVICE float operator()(float score) const { return arch::tanh(score * scale); }
};

// Applies the cap if `capped`, and returns the positive factor that still turns the scores into
// logits. That is 1 if `as_logits`.
template <int Columns>
FOVEAL_DEVICE float prepare_scores(Accumulator<Columns>& scores, const LogitScale& scale,
                                   bool capped, bool as_logits) {
  if (capped) scores.update(Softcap{scale.inner});
  if (as_logits || scale.outer <= 0) [[unlikely]] {
    scores.update([&](float score) { return arch::rounded_product(score, scale.outer); });
    return 1;
  }
  return scale.outer;
}

// Weights of type T are raised by this power of two. For FP8 that leaves nearly 4 bits for later
// keys above the reference, and 14 below it.
template <class T>
inline constexpr int kLiftBits = sizeof(T) == 1 ? 5 : 0;

// Weights are exp(logit - reference). Any reference gives the same softmax, so long as the weights
// stay in range. `weigh` moves the reference to the row's maximum; `try_weigh` leaves it alone,
// which saves finding the maximum and rescaling the output.
struct OnlineSoftmax {
  // Below fp16's largest number, and low enough that a dominant key still gets a weight of
  // exactly 1.
  static constexpr float kLargestWeight = 16384;

  float reference[kThreadRows];
  float partial_sum[kThreadRows];  // over this thread's columns
  // What `try_weigh` adds to a logit in base 2. Infinite, so that it fails, if the reference is
  // unfit.
  float stale_intercept[kThreadRows];

  FOVEAL_DEVICE void reset() {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      reference[row] = -kInfinity;
      partial_sum[row] = 0;
    }
  }

  // Weighs the operand's steps from Begin up to End, and sums them from step 0 into `tile_sum`.
  // A logit in base 2 is transform(score) * slope.
  template <int Begin, int End, class T, int Columns, class Transform>
  FOVEAL_DEVICE void try_weigh(Operand<T, Columns>& weights, const Accumulator<Columns>& scores,
                               const Transform& transform, const float (&slope)[kThreadRows],
                               float (&tile_sum)[kThreadRows]) const {
    exponentiate<Begin, End>(weights, scores, transform, slope, stale_intercept, tile_sum);
  }

  // Keeps the weights that were tried, unless some row of the warp for which `counts(row)` holds
  // got too large a one, or NaN. The tile must then go through `weigh`.
  template <class T, int Columns, class Counts>
  FOVEAL_DEVICE bool accept(const Operand<T, Columns>& weights,
                            const float (&tile_sum)[kThreadRows], const Counts& counts) {
    const bool suspect[kThreadRows] = {is_suspect<T>(tile_sum[0]), is_suspect<T>(tile_sum[1])};
    if (arch::any_lane(suspect[0] || suspect[1])) [[unlikely]] {
      const auto fails = [&](int row) {
        return suspect[row] && may_overflow(weights, row) && counts(row);
      };
      if (arch::any_lane(fails(0) || fails(1))) return false;
    }
    add(tile_sum);
    return true;
  }

  // If no lane's sums are, `add` does all that `accept` would.
  template <class T>
  FOVEAL_DEVICE static bool is_suspect(float tile_sum) {
    return !(tile_sum <= (sizeof(T) == 1 ? E4M3::kLargest : kLargestWeight));
  }

  FOVEAL_DEVICE void add(const float (&tile_sum)[kThreadRows]) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) partial_sum[row] += tile_sum[row];
  }

  // A logit is score * scale, with a positive scale; masked scores are -inf. Earlier weights, and
  // sums of them, must be multiplied by `rescale`.
  template <class T, int Columns>
  FOVEAL_DEVICE void weigh(Operand<T, Columns>& weights, Accumulator<Columns>& scores, float scale,
                           float (&rescale)[kThreadRows]) {
    float shift[kThreadRows];
    bool huge = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float maximum =
          arch::max(reference[row], arch::rounded_product(scores.row_max(row), scale));
      shift[row] = maximum == -kInfinity ? 0 : maximum;
      rescale[row] = arch::exp2((reference[row] - shift[row]) * kLog2E);
      reference[row] = maximum;
      stale_intercept[row] =
          arch::abs(maximum) > kLargestFusedShift ? kInfinity : intercept_of<T>(maximum);
      huge = huge || arch::abs(shift[row]) > kLargestFusedShift;
    }
    float slope[kThreadRows] = {scale * kLog2E, scale * kLog2E};
    if (arch::any_lane(huge)) [[unlikely]] {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        if (arch::abs(shift[row]) <= kLargestFusedShift) continue;
        scores.update_row(
            row, [&](float score) { return arch::rounded_product(score, scale) - shift[row]; });
        slope[row] = kLog2E;
        shift[row] = 0;
      }
    }
    float tile_sum[kThreadRows];
    exponentiate<0, Operand<T, Columns>::kSteps>(
        weights, scores, Unchanged{}, slope, {intercept_of<T>(shift[0]), intercept_of<T>(shift[1])},
        tile_sum);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      partial_sum[row] = arch::fma(partial_sum[row], rescale[row], tile_sum[row]);
    }
  }

  // Whether `try_weigh` can succeed, in the whole warp.
  [[nodiscard]] FOVEAL_DEVICE bool has_usable_references() const {
    return !arch::any_lane(arch::max(stale_intercept[0], stale_intercept[1]) == kInfinity);
  }

  // Even lanes get their row 0, and odd lanes their row 1.
  [[nodiscard]] FOVEAL_DEVICE RowResult own_row() const {
    const bool odd = lane_index() % 2 != 0;
    float sum = (odd ? partial_sum[1] : partial_sum[0]) +
                arch::shuffle_xor(odd ? partial_sum[0] : partial_sum[1], 1);
    sum += arch::shuffle_xor(sum, 2);
    return {.reference = odd ? reference[1] : reference[0], .sum = sum};
  }

 private:
  // One fused multiply-add both scales and shifts, but it cancels only to within the shift's
  // rounding. A larger shift (a bias may be -FLT_MAX) is subtracted first.
  static constexpr float kLargestFusedShift = 4096;

  template <class T>
  FOVEAL_DEVICE static float intercept_of(float shift) {
    return kLiftBits<T> == 0 ? shift * -kLog2E : arch::fma(shift, -kLog2E, kLiftBits<T>);
  }

  // Many FP8 weights of the usual size also make a large sum, so there the bytes decide.
  template <class T, int Columns>
  FOVEAL_DEVICE static bool may_overflow(const Operand<T, Columns>& weights, int row) {
    if constexpr (sizeof(T) > 1) return true;
    std::uint32_t carries = 0;  // the largest number is 0x7E, and NaN is 0x7F
#pragma unroll
    for (int i = 0; i < 2 * Operand<T, Columns>::kSteps; ++i) {
      carries |= weights.steps[i / 2][2 * (i % 2) + row] + 0x02020202U;
    }
    return (carries & 0x80808080U) != 0;
  }

  template <int Begin, int End, class T, int Columns, class Transform>
  FOVEAL_DEVICE static void exponentiate(Operand<T, Columns>& weights,
                                         const Accumulator<Columns>& scores,
                                         const Transform& transform,
                                         const float (&slope)[kThreadRows],
                                         const float (&intercept)[kThreadRows],
                                         float (&sum)[kThreadRows]) {
    constexpr int kWordElements = 4 / sizeof(T);
#pragma unroll
    for (int word = 2 * Begin; word < 2 * End; ++word) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        float values[kWordElements];
#pragma unroll
        for (int i = 0; i < kWordElements; ++i) {
          const float score = scores.at(row, (word * kWordElements + i) / 2, i % 2);
          values[i] = arch::exp2(arch::fma(transform(score), slope[row], intercept[row]));
        }
        std::uint32_t& packed = weights.steps[word / 2][2 * (word % 2) + row];
        if constexpr (sizeof(T) == 1) {
          packed = arch::pack<T>(values[0], values[1], values[2], values[3]);
        } else {
          packed = arch::pack<T>(values[0], values[1]);
        }
#pragma unroll
        for (int i = 0; i < kWordElements; ++i) {
          sum[row] = word == 0 && i == 0 ? values[i] : sum[row] + values[i];
        }
      }
    }
  }
};

}  // namespace foveal::tile
