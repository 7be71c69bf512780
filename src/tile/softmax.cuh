// Softmax over a row that arrives a tile at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// One fused multiply-add both scales and shifts, but it cancels only to within the shift's
// rounding. Past this (a bias may be -FLT_MAX), the two are done apart.
inline constexpr float kLargestFusedShift = 4096;

// Weights of type T are raised by this power of two; see fp8_softmax.cuh.
template <class T>
inline constexpr int kLiftBits = sizeof(T) == 1 ? 5 : 0;

// Weights are exp(logit - reference). Any reference gives the same softmax, so long as the weights
// stay in range. `weigh` moves the reference to the row's maximum; `try_weigh` leaves it alone,
// which saves finding the maximum and rescaling the output.
struct OnlineSoftmax {
  // Below T's largest number, and low enough that a key which all but fills its row still gets a
  // weight of exactly 1.
  template <class T>
  static constexpr float kLargestWeight = std::is_same_v<T, BFloat16> ? 0x1p24F : 0x1p14F;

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
  // A logit in base 2 is transform(score) * slope, plus what `tilt` adds.
  template <int Begin, int End, class T, int Columns, class Transform, class Tilt = Level>
  FOVEAL_DEVICE void try_weigh(Operand<T, Columns>& weights, const Accumulator<Columns>& scores,
                               const Transform& transform, const float (&slope)[kThreadRows],
                               float (&tile_sum)[kThreadRows], const Tilt& tilt = {}) const {
    exponentiate<Begin, End>(weights, scores, transform, slope, stale_intercept, tile_sum, tilt);
  }

  // Unless some lane's sum is, the weights that were tried are good. `add` their sums.
  template <class T>
  FOVEAL_DEVICE static bool is_suspect(float tile_sum) {
    return !(tile_sum <= kLargestWeight<T>);
  }

  // Whether some row of the warp for which `counts(row)` holds got too large a weight, or NaN. The
  // tile must then go through `weigh`.
  template <class T, int Columns, class Counts>
  FOVEAL_DEVICE static bool rejects(const Operand<T, Columns>& /*weights*/,
                                    const float (&tile_sum)[kThreadRows], const Counts& counts) {
    return arch::any_lane((is_suspect<T>(tile_sum[0]) && counts(0)) ||
                          (is_suspect<T>(tile_sum[1]) && counts(1)));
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
    weigh_against([&](int row, float top) { return arch::max(reference[row], top); }, weights,
                  scores, scale, rescale);
  }

  // The same with `choose(row, top)` for a row's new reference. It is no lower than `top`, the
  // row's largest logit in the tile.
  template <class Choose, class T, int Columns>
  FOVEAL_DEVICE void weigh_against(const Choose& choose, Operand<T, Columns>& weights,
                                   Accumulator<Columns>& scores, float scale,
                                   float (&rescale)[kThreadRows]) {
    float shift[kThreadRows];
    bool huge = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float maximum = choose(row, arch::rounded_product(scores.row_max(row), scale));
      shift[row] = shift_for(maximum);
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

  // Whether `try_weigh` can succeed in the warp's rows for which `counts(row)` holds. The others
  // get no vote: they may hold stale data, and the two paths round differently.
  template <class Counts>
  [[nodiscard]] FOVEAL_DEVICE bool has_usable_references(const Counts& counts) const {
    const bool unfit[kThreadRows] = {stale_intercept[0] == kInfinity,
                                     stale_intercept[1] == kInfinity};
    if (!arch::any_lane(unfit[0] || unfit[1])) [[likely]] {
      return true;
    }
    return !arch::any_lane((unfit[0] && counts(0)) || (unfit[1] && counts(1)));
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
  template <class T>
  FOVEAL_DEVICE static float intercept_of(float shift) {
    return kLiftBits<T> == 0 ? shift * -kLog2E : arch::fma(shift, -kLog2E, kLiftBits<T>);
  }

  template <int Begin, int End, class T, int Columns, class Transform, class Tilt = Level>
  FOVEAL_DEVICE static void exponentiate(Operand<T, Columns>& weights,
                                         const Accumulator<Columns>& scores,
                                         const Transform& transform,
                                         const float (&slope)[kThreadRows],
                                         const float (&intercept)[kThreadRows],
                                         float (&sum)[kThreadRows], const Tilt& tilt = {}) {
    constexpr int kWordElements = 4 / sizeof(T);
#pragma unroll
    for (int word = 2 * Begin; word < 2 * End; ++word) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        float values[kWordElements];
#pragma unroll
        for (int i = 0; i < kWordElements; ++i) {
          const int group = (word * kWordElements + i) / 2;
          values[i] = arch::exp2(arch::fma(transform(scores.at(row, group, i % 2)), slope[row],
                                           tilt(intercept[row], row, 8 * group + i % 2)));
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
