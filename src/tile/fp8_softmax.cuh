// The online softmax for weights in e4m3, which spans only 18 octaves.
//
// The reference gets a weight of 2^5. That leaves nearly 4 octaves for later keys above it, and 14
// below, where many keys together can still outweigh a strong one, such as an attention sink. So
// the reference may also fall. A tile is *strong* if it holds a key near the row's peak. When the
// other tiles are *faint* on average, and one more comes, the reference drops until they no longer
// are. One faint tile among ordinary ones changes nothing, so peaked rows seldom pay for this.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "tile/fragments.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// Its functions are those of OnlineSoftmax, whose `partial_sum` here leaves out the strong tiles.
class Fp8Softmax : private OnlineSoftmax {
 public:
  using OnlineSoftmax::has_usable_references;
  using OnlineSoftmax::try_weigh;

  FOVEAL_DEVICE void reset() {
    OnlineSoftmax::reset();
    tiles_ = 0;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      peak_[row] = -kInfinity;
      strong_sum_[row] = 0;
    }
  }

  // Has `accept` look for faint tiles until it finds no row at risk. `weigh` asks for that too.
  // Call it now and then, since a long row's average sinks.
  FOVEAL_DEVICE void watch() { suspect_above_ = -1; }

  [[nodiscard]] FOVEAL_DEVICE bool is_suspect(float tile_sum) const {
    return !(tile_sum <= suspect_above_);
  }

  FOVEAL_DEVICE void add(const float (&tile_sum)[kThreadRows]) {
    OnlineSoftmax::add(tile_sum);
    ++tiles_;
  }

  template <int Columns, class Counts>
  FOVEAL_DEVICE bool accept(const Operand<E4M3, Columns>& weights,
                            const float (&tile_sum)[kThreadRows], const Counts& counts) {
    if (arch::any_lane(is_suspect(tile_sum[0]) || is_suspect(tile_sum[1]))) [[unlikely]] {
      const auto overflows = [&](int row) {
        return !(tile_sum[row] <= E4M3::kLargest) && has_saturated(weights, row) && counts(row);
      };
      if (arch::any_lane(overflows(0) || overflows(1))) return false;
      if (suspect_above_ < 0 && must_fall(tile_sum, counts)) return false;
    }
    add(tile_sum);
    return true;
  }

  template <int Columns>
  FOVEAL_DEVICE void weigh(Operand<E4M3, Columns>& weights, Accumulator<Columns>& scores,
                           float scale, float (&rescale)[kThreadRows]) {
    const float ordinary[kThreadRows] = {partial_sum[0], partial_sum[1]};
    bool strong[kThreadRows];
    const auto choose = [&](int row, float top) {
      strong[row] = top >= peak_[row] - kStrongRange;
      peak_[row] = arch::max(peak_[row], top);
      const float mean = mean_tile_sum(row);
      const bool falls = mean < kFaintSum && top < reference[row] - kFaintGap && top > -kInfinity;
      const float fallen = reference[row] + arch::log2(mean / kWantedSum) * kLn2;
      return arch::max(falls ? arch::max(fallen, floor_of(row)) : reference[row], top);
    };
    weigh_against(choose, weights, scores, scale, rescale);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      strong_sum_[row] *= rescale[row];
      if (!strong[row]) continue;
      const float earlier = arch::rounded_product(ordinary[row], rescale[row]);
      strong_sum_[row] += partial_sum[row] - earlier;
      partial_sum[row] = earlier;
    }
    ++tiles_;
    watch();
  }

  // Against the peak, which is the row's maximum if every tile went through `weigh`.
  [[nodiscard]] FOVEAL_DEVICE RowResult own_row() const {
    OnlineSoftmax whole = *this;
    whole.add(strong_sum_);
    const RowResult own = whole.own_row();
    const float peak = lane_index() % 2 != 0 ? peak_[1] : peak_[0];
    const float fall = own.reference < peak ? own.reference - peak : 0;
    const float factor = arch::exp2(fall * kLog2E) / (1 << kLiftBits<E4M3>);
    return {.reference = peak, .sum = own.sum * factor, .factor = factor};
  }

 private:
  // Sums of a tile's weights. With less than the first, most are subnormal. The second leaves room
  // for a key that is 50 times a whole tile.
  static constexpr float kFaintSum = 0.75F;
  static constexpr float kWantedSum = 8;
  // Differences of logits. Every key of a faint tile is below the reference by more than the first.
  static constexpr float kFaintGap = 3;
  static constexpr float kStrongRange = 2;
  static constexpr float kLargestFall = 20 * kLn2;

  [[nodiscard]] FOVEAL_DEVICE float floor_of(int row) const { return peak_[row] - kLargestFall; }

  // The whole warp calls it.
  [[nodiscard]] FOVEAL_DEVICE float mean_tile_sum(int row) const {
    return sum_over_lanes<kRowLanes>(partial_sum[row]) * arch::reciprocal(tiles_);
  }

  // One faint lane is enough, since the row's other lanes may hold another strong key.
  template <class Counts>
  FOVEAL_DEVICE bool must_fall(const float (&tile_sum)[kThreadRows], const Counts& counts) {
    constexpr float kFaintLaneSum = kFaintSum / kRowLanes;
    bool at_risk = false;
    bool falls = false;
    if (arch::any_lane(tile_sum[0] < kFaintLaneSum || tile_sum[1] < kFaintLaneSum)) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        if (mean_tile_sum(row) < kFaintSum && reference[row] > floor_of(row) && counts(row)) {
          at_risk = true;
          falls = falls || (tile_sum[row] > 0 && tile_sum[row] < kFaintLaneSum);
        }
      }
    }
    if (!arch::any_lane(at_risk)) suspect_above_ = E4M3::kLargest;
    return arch::any_lane(falls);
  }

  // Many weights of the usual size also make a large sum, so the bytes decide.
  template <int Columns>
  FOVEAL_DEVICE static bool has_saturated(const Operand<E4M3, Columns>& weights, int row) {
    std::uint32_t carries = 0;  // the largest number is 0x7E, and NaN is 0x7F
#pragma unroll
    for (int i = 0; i < 2 * Operand<E4M3, Columns>::kSteps; ++i) {
      carries |= weights.steps[i / 2][2 * (i % 2) + row] + 0x02020202U;
    }
    return (carries & 0x80808080U) != 0;
  }

  float peak_[kThreadRows]{};  // the largest logit that `weigh` has met
  float strong_sum_[kThreadRows]{};
  float tiles_ = 0;
  float suspect_above_ = E4M3::kLargest;  // the same in every lane
};

// Under inputs of type T.
template <class T>
using Softmax = std::conditional_t<sizeof(T) == 1, Fp8Softmax, OnlineSoftmax>;

}  // namespace foveal::tile
