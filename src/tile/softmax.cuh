// Softmax over a row that arrives a tile at a time.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// 2^(x * slope + intercept) without the special-function unit, to a relative 8e-5.
// The exponent is clamped to [-126, 127].
class PolynomialExp2 {
 public:
  FOVEAL_DEVICE PolynomialExp2(float slope, float intercept)
      : slope_(slope * (1 / kRange)), intercept_((intercept - kLowest) * (1 / kRange)) {}

  FOVEAL_DEVICE float operator()(float x) const {
    // Adding kRounder leaves the nearest integer in the low bits, ready to join the exponent.
    constexpr float kRounder = 12582912;
    const float position = arch::saturating_fma(x, slope_, intercept_);
    const float rounded = arch::fma(position, kRange, kRounder + kLowest);
    const float fraction = arch::fma(position, kRange, (kRounder + kLowest) - rounded);
    float power = arch::fma(fraction, 0.05517167F, 0.24261113F);
    power = arch::fma(power, fraction, 0.69326099F);
    power = arch::fma(power, fraction, 0.99992807F);
    return arch::float_from_bits(arch::float_bits(power) + (arch::float_bits(rounded) << 23));
  }

 private:
  static constexpr float kLowest = -126;
  static constexpr float kRange = 253;
  float slope_;
  float intercept_;
};

// Weights are exp(logit - reference). Any reference gives the same softmax, so long as the weights
// stay in range. `weigh` moves the reference to the row's maximum; `try_weigh` leaves it alone,
// which saves finding the maximum and rescaling the output.
struct OnlineSoftmax {
  // Below fp16's largest number, and low enough that a dominant key still gets a weight of
  // exactly 1.
  static constexpr float kLargestWeight = 16384;

  float reference[kThreadRows];
  float partial_sum[kThreadRows];  // over this thread's columns

  FOVEAL_DEVICE void reset() {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      reference[row] = -kInfinity;
      partial_sum[row] = 0;
    }
  }

  // The logits are scores * scale, none of them masked. Returns false, for the whole warp and with
  // the state unchanged, if a row that `counts` got too large a weight.
  // Every PolynomialPeriod-th group of columns (none if 0) spares the special-function unit.
  template <int PolynomialPeriod, class T, int Columns>
  FOVEAL_DEVICE bool try_weigh(Operand<T, Columns>& weights, const Accumulator<Columns>& scores,
                               float scale, const bool (&counts)[kThreadRows]) {
    const float slope = scale * kLog2E;
    float tile_sum[kThreadRows];
#pragma unroll
    for (int group = 0; group < Accumulator<Columns>::kGroups; ++group) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const float intercept = reference[row] * -kLog2E;
        const auto weigh_one = [&](int side) {
          const float score = scores.at(row, group, side);
          if (PolynomialPeriod > 0 && (2 * group + row + 1) % PolynomialPeriod == 0) {
            return PolynomialExp2(slope, intercept)(score);
          }
          return arch::exp2(arch::fma(score, slope, intercept));
        };
        const float left = weigh_one(0);
        const float right = weigh_one(1);
        weights.set(row, group, left, right);
        tile_sum[row] = (group == 0 ? left : tile_sum[row] + left) + right;
      }
    }
    if (arch::any_lane((counts[0] && tile_sum[0] > kLargestWeight) ||
                       (counts[1] && tile_sum[1] > kLargestWeight))) {
      return false;
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) partial_sum[row] += tile_sum[row];
    return true;
  }

  // Masked logits are -inf. Earlier weights, and sums of them, must be multiplied by `rescale`.
  template <class T, int Columns>
  FOVEAL_DEVICE void weigh(Operand<T, Columns>& weights, const Accumulator<Columns>& logits,
                           float (&rescale)[kThreadRows]) {
    constexpr int kGroups = Accumulator<Columns>::kGroups;
    float shift[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float left = reference[row];
      float right = logits.at(row, 0, 1);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        left = arch::max(left, logits.at(row, group, 0));
        if (group > 0) right = arch::max(right, logits.at(row, group, 1));
      }
      const float maximum = max_over_lanes<kRowLanes>(arch::max(left, right));
      shift[row] = maximum == -kInfinity ? 0 : maximum;
      rescale[row] = arch::exp2((reference[row] - shift[row]) * kLog2E);
      reference[row] = maximum;
      partial_sum[row] *= rescale[row];
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        // Subtracting first keeps a bias as low as -FLT_MAX from overflowing.
        const float left = arch::exp2((logits.at(row, group, 0) - shift[row]) * kLog2E);
        const float right = arch::exp2((logits.at(row, group, 1) - shift[row]) * kLog2E);
        weights.set(row, group, left, right);
        partial_sum[row] += left + right;
      }
    }
  }

  [[nodiscard]] FOVEAL_DEVICE float row_sum(int row) const {
    return sum_over_lanes<kRowLanes>(partial_sum[row]);
  }
};

}  // namespace foveal::tile
