// The online softmax for weights in e4m3, which spans only 18 octaves.
//
// The reference gets a weight of 2^5. That leaves nearly 4 octaves for later keys above it, and 14
// below, where many keys together can still outweigh a strong one, such as an attention sink. So
// the reference may also fall.
//
// A tile is *strong* if it holds a key near the row's peak. A row falls when its other tiles are
// *faint* on average, and a new tile shows that their weight is spread over many keys. In a row
// that is merely peaked, a few keys hold that weight: they lose nothing, and would only lift the
// reference again, at the cost of a tile done twice.
#pragma once

#include <algorithm>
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
  using OnlineSoftmax::add;
  using OnlineSoftmax::has_usable_references;
  using OnlineSoftmax::try_weigh;

  FOVEAL_DEVICE void reset() {
    OnlineSoftmax::reset();
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      peak_[row] = -kInfinity;
      strong_sum_[row] = 0;
      looks_[row] = 0;
    }
  }

  // Before `accept` and `weigh`. Counting here would lengthen the loop over plain tiles.
  FOVEAL_DEVICE void set_earlier_tiles(int count) { tiles_ = count; }

  // Has `accept` look at the next tile. Call it now and then, since a long row's average sinks.
  FOVEAL_DEVICE void watch() {
    suspect_above_ = -1;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) looks_[row] = std::max(looks_[row], 1);
  }

  // Before a `weigh` that follows no trial, where a fall costs nothing.
  FOVEAL_DEVICE void allow_falls() { looks_[0] = looks_[1] = kFall; }

  [[nodiscard]] FOVEAL_DEVICE bool is_suspect(float tile_sum) const {
    return !(tile_sum <= suspect_above_);
  }

  template <int Columns, class Counts>
  FOVEAL_DEVICE bool accept(const Operand<E4M3, Columns>& weights,
                            const float (&tile_sum)[kThreadRows], const Counts& counts) {
    if (arch::any_lane(is_suspect(tile_sum[0]) || is_suspect(tile_sum[1]))) [[unlikely]] {
      if (overflows(weights, tile_sum, counts)) return false;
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
      const bool may_fall = looks_[row] == kFall;
      float lowest = reference[row];
      if (arch::any_lane(may_fall)) {
        const float mean = ordinary_sum(row) * arch::reciprocal(static_cast<float>(tiles_));
        if (may_fall && mean < kFaintSum && top < lowest - kFaintGap && top > -kInfinity)
          lowest = arch::max(lowest + arch::log2(mean / kWantedSum) * kLn2, floor_of(row));
      }
      if (may_fall || top > lowest + kStrongRange) looks_[row] = kLooks;
      strong[row] = top >= peak_[row] - kStrongRange;
      peak_[row] = arch::max(peak_[row], top);
      return arch::max(lowest, top);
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
    suspect_above_ = -1;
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
  // The share of a typical tile that must be spread. Logits with a deviation of 2 mostly have it,
  // and with 5 seldom.
  static constexpr float kLeastSpread = 0.25F;
  static constexpr int kLooks = 3;  // after a row's reference has moved
  static constexpr int kFall = kLooks + 1;

  [[nodiscard]] FOVEAL_DEVICE float floor_of(int row) const { return peak_[row] - kLargestFall; }

  // The whole warp calls it.
  [[nodiscard]] FOVEAL_DEVICE float ordinary_sum(int row) const {
    return sum_over_lanes<kRowLanes>(partial_sum[row]);
  }

  template <class Counts>
  FOVEAL_DEVICE bool must_fall(const float (&tile_sum)[kThreadRows], const Counts& counts) {
    const auto is_faint = [&](int row) {
      return looks_[row] > 0 && tile_sum[row] < kFaintSum / kRowLanes;
    };
    if (!arch::any_lane(is_faint(0) || is_faint(1))) [[likely]] {
      looks_[0] = looks_[1] = 0;
      suspect_above_ = E4M3::kLargest;
      return false;
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) look_at(row, tile_sum[row], counts(row));
    if (!arch::any_lane(looks_[0] > 0 || looks_[1] > 0)) suspect_above_ = E4M3::kLargest;
    return arch::any_lane(looks_[0] == kFall || looks_[1] == kFall);
  }

  FOVEAL_DEVICE void look_at(int row, float lane_sum, bool counts) {
    const auto tiles = static_cast<float>(tiles_);
    const float earlier = ordinary_sum(row);
    const float sum = sum_over_lanes<kRowLanes>(lane_sum);
    // What the tile would weigh if every lane were like the faintest that sees a key.
    const float spread =
        -kRowLanes * max_over_lanes<kRowLanes>(lane_sum > 0 ? -lane_sum : -kInfinity);
    // A tile that may be strong is left out, and `weigh` then finds whether it is.
    const float typical =
        (earlier + (sum < kWantedSum / 2 ? sum : 0)) * arch::reciprocal(tiles + 1);
    if (looks_[row] == 0 || !counts || earlier >= kFaintSum * tiles ||
        reference[row] <= floor_of(row)) {
      looks_[row] = 0;
    } else if (spread < kFaintSum && spread >= kLeastSpread * typical) {
      looks_[row] = kFall;
    } else if (sum > 0) {
      --looks_[row];
    }
  }

  // Many weights of the usual size also make a large sum, so the bytes decide.
  template <int Columns, class Counts>
  FOVEAL_DEVICE static bool overflows(const Operand<E4M3, Columns>& weights,
                                      const float (&tile_sum)[kThreadRows], const Counts& counts) {
    const auto is_large = [&](int row) { return !(tile_sum[row] <= E4M3::kLargest); };
    if (!arch::any_lane(is_large(0) || is_large(1))) return false;
    const auto fails = [&](int row) {
      return is_large(row) && has_saturated(weights, row) && counts(row);
    };
    return arch::any_lane(fails(0) || fails(1));
  }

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
  int looks_[kThreadRows]{};  // how many more tiles may show a need to fall; or kFall
  int tiles_ = 0;
  float suspect_above_ = E4M3::kLargest;  // the same in every lane
};

// Under inputs of type T.
template <class T>
using Softmax = std::conditional_t<sizeof(T) == 1, Fp8Softmax, OnlineSoftmax>;

}  // namespace foveal::tile
