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
//
// A row without a query may make its warp look at a tile, from stale numbers. So a look must leave
// a row that gave no cause for it just as it would be without one, or results would not repeat.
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

  // Before `rejects` and `weigh`. Counting here would lengthen the loop over plain tiles.
  FOVEAL_DEVICE void set_earlier_tiles(int count) { tiles_ = count; }

  // Has `rejects` look at the next tile. Call it now and then, since a long row's average sinks.
  FOVEAL_DEVICE void watch() {
    suspect_above_ = -1;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) looks_[row] = std::max(looks_[row], 1);
  }

  // Before a `weigh` that follows no trial, where a fall costs nothing.
  FOVEAL_DEVICE void allow_falls() { looks_[0] = looks_[1] = kFall; }

  template <class T = E4M3>
  [[nodiscard]] FOVEAL_DEVICE bool is_suspect(float tile_sum) const {
    return !(tile_sum <= suspect_above_);
  }

  // Many weights of the usual size also make a large sum, so the bytes decide. That is frequent,
  // and holds up every warp that takes turns with this one, so it needs only one vote.
  template <int Columns, class Counts>
  FOVEAL_DEVICE bool rejects(const Operand<E4M3, Columns>& weights,
                             const float (&tile_sum)[kThreadRows], const Counts& counts) {
    const bool saturated[kThreadRows] = {has_saturated(weights, 0), has_saturated(weights, 1)};
    const auto is_faint = [&](int row) {
      return looks_[row] > 0 && tile_sum[row] < kFaintSum / kRowLanes;
    };
    if (!arch::any_lane(saturated[0] || saturated[1] || is_faint(0) || is_faint(1))) [[likely]] {
      stop_looking();
      return false;
    }
    const bool live[kThreadRows] = {counts(0), counts(1)};
    return arch::any_lane((saturated[0] && live[0]) || (saturated[1] && live[1])) ||
           must_fall(tile_sum, live);
  }

  template <int Columns>
  FOVEAL_DEVICE void weigh(Operand<E4M3, Columns>& weights, Accumulator<Columns>& scores,
                           float scale, float (&rescale)[kThreadRows]) {
    const float ordinary[kThreadRows] = {partial_sum[0], partial_sum[1]};
    const bool any_may_fall = arch::any_lane(looks_[0] == kFall || looks_[1] == kFall);
    bool strong[kThreadRows];
    const auto choose = [&](int row, float top) {
      const bool may_fall = looks_[row] == kFall;
      float lowest = reference[row];
      if (any_may_fall) [[unlikely]] {
        const float mean = sum_over_lanes<kRowLanes>(partial_sum[row]) * share_of_tiles(0);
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
    if (looks_[0] > 0 || looks_[1] > 0) suspect_above_ = -1;
  }

  // Against the peak, which is the row's maximum if every tile went through `weigh`.
  [[nodiscard]] FOVEAL_DEVICE RowResult own_row() const {
    OnlineSoftmax whole = static_cast<const OnlineSoftmax&>(*this);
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
  static constexpr float kStrongRange = 4;
  static constexpr float kLargestFall = 20 * kLn2;
  // The share of a typical tile that must be spread. Logits with a deviation of 2 mostly have it,
  // and with 5 seldom.
  static constexpr float kLeastSpread = 0.25F;
  static constexpr float kUnsaturated = 430;  // no weight up to it rounds to the largest number
  static constexpr int kLooks = 2;            // after a row's reference has moved
  static constexpr int kFall = kLooks + 1;

  [[nodiscard]] FOVEAL_DEVICE float floor_of(int row) const { return peak_[row] - kLargestFall; }

  [[nodiscard]] FOVEAL_DEVICE float share_of_tiles(int more) const {
    return arch::reciprocal(static_cast<float>(tiles_ + more));
  }

  FOVEAL_DEVICE void stop_looking() {
    looks_[0] = looks_[1] = 0;
    suspect_above_ = kUnsaturated;
  }

  FOVEAL_DEVICE bool must_fall(const float (&tile_sum)[kThreadRows],
                               const bool (&live)[kThreadRows]) {
    float sums[kThreadRows];
    float faintest[kThreadRows];  // of the lanes that see a key, negated
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      // A lane that may hold a strong key is left out, and `weigh` then finds whether it does.
      sums[row] = partial_sum[row] + (tile_sum[row] < kFaintSum ? tile_sum[row] : 0);
      faintest[row] = tile_sum[row] > 0 ? -tile_sum[row] : -kInfinity;
    }
    // Side by side, so that the shuffles' latencies overlap.
#pragma unroll
    for (int i = 0; i < 2 * kThreadRows; ++i) {
      sums[i % 2] += arch::shuffle_xor(sums[i % 2], 1 << i / 2);
      faintest[i % 2] = arch::max(faintest[i % 2], arch::shuffle_xor(faintest[i % 2], 1 << i / 2));
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float mean = sums[row] * share_of_tiles(1);
      const float spread = -kRowLanes * faintest[row];
      const bool sees_keys = spread < kInfinity;
      const bool at_risk = looks_[row] > 0 && live[row] && mean < kFaintSum &&
                           reference[row] > floor_of(row) && (spread < kFaintSum || !sees_keys);
      const bool falls = sees_keys && spread >= kLeastSpread * mean;
      looks_[row] = !at_risk ? 0 : (falls ? kFall : looks_[row] - (sees_keys ? 1 : 0));
    }
    if (looks_[0] == 0 && looks_[1] == 0) stop_looking();
    return arch::any_lane(looks_[0] == kFall || looks_[1] == kFall);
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
  float suspect_above_ = kUnsaturated;  // negative while a row has looks left
};

// Under inputs of type T.
template <class T>
using Softmax = std::conditional_t<sizeof(T) == 1, Fp8Softmax, OnlineSoftmax>;

}  // namespace foveal::tile
