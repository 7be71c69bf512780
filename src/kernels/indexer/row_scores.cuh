// What a consumer warp does with a block's 16 scores. Two lanes hold each, and own its row.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/nan_max.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/indexer/candidate.cuh"
#include "kernels/indexer/params.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

// Of the four lanes that share two rows of a fragment, the even ones own the first.
FOVEAL_DEVICE int own_row() { return tile::fragment_row(tile::lane_index() % 2); }
FOVEAL_DEVICE bool is_first_owner() { return (tile::lane_index() & 2) == 0; }
constexpr int first_owner(int row) { return (row & 7) * tile::kRowLanes + (row >> 3); }

// The largest of this lane's products with a block's keys, which may come in parts.
struct LaneMaxima {
  float values[4];  // two for each of its rows

  template <int Keys>
  FOVEAL_DEVICE static LaneMaxima of(const tile::Accumulator<Keys>& products) {
    LaneMaxima maxima{
        {products.values[0], products.values[1], products.values[2], products.values[3]}};
    maxima.include<1>(products);
    return maxima;
  }

  template <int FirstGroup = 0, int Keys>
  FOVEAL_DEVICE void include(const tile::Accumulator<Keys>& products) {
#pragma unroll
    for (int i = 4 * FirstGroup; i < tile::Accumulator<Keys>::kValues; ++i)
      values[i % 4] = arch::max_or_nan(values[i % 4], products.values[i]);
  }

  [[nodiscard]] FOVEAL_DEVICE float of_own_row() const {
    const float first = arch::max_or_nan(values[0], values[1]);
    const float second = arch::max_or_nan(values[2], values[3]);
    const bool odd = tile::lane_index() % 2 != 0;
    const float half =
        arch::max_or_nan(odd ? second : first, arch::shuffle_xor(odd ? first : second, 1));
    return arch::max_or_nan(half, arch::shuffle_xor(half, 2));
  }
};

// Leaves this lane's own row its first `own_keys` products. By selection, since the keys that a row
// cannot see may hold NaN.
template <int Keys>
FOVEAL_DEVICE void hide(tile::Accumulator<Keys>& products, int own_keys) {
#pragma unroll
  for (int half = 0; half < tile::kThreadRows; ++half) {
    const int columns =
        arch::shuffle(own_keys, first_owner(tile::fragment_row(half))) - tile::fragment_column();
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) {
      if (i / 2 * 8 + i % 2 >= columns) products.at(half, i / 2, i % 2) = -kInfinity;
    }
  }
}

// Each row's best blocks so far. Its first owner has the better half of them.
//
// All 16 rows insert at once, in the same instructions wherever their scores land. So scores that
// rise along the keys cost a fixed amount more, which the other warpgroups' products hide.
class RunningList {
 public:
  // Blocks come in ascending order. A rank of 0 is never taken.
  FOVEAL_DEVICE void offer(std::uint32_t rank, int block) {
    if (!arch::any_lane(rank > ranks_[kHalf - 1])) return;
    const std::uint32_t partner_rank = arch::shuffle_xor(ranks_[kHalf - 1], 2);
    const std::uint32_t partner_tag = arch::shuffle_xor(tags_[kHalf - 1], 2);
    // What enters the second half may be what falls out of the first.
    const bool spills = !is_first_owner() && rank > partner_rank;
    const std::uint32_t new_rank = spills ? partner_rank : rank;
    const std::uint32_t new_tag = spills ? partner_tag : tag_of(block);
#pragma unroll
    for (int i = kHalf - 1; i >= 0; --i) {
      const int above = i > 0 ? i - 1 : 0;
      const bool moves = rank > ranks_[i];
      const bool shifts = i > 0 && rank > ranks_[above];
      const std::uint32_t next_rank = shifts ? ranks_[above] : new_rank;
      const std::uint32_t next_tag = shifts ? tags_[above] : new_tag;
      ranks_[i] = moves ? next_rank : ranks_[i];
      tags_[i] = moves ? next_tag : tags_[i];
    }
  }

  FOVEAL_DEVICE void store(List& list) const {
    Candidate* const half = list.entries + (is_first_owner() ? 0 : kHalf);
#pragma unroll
    for (int i = 0; i < kHalf; i += 2) {
      arch::store_global(half + i, {{tags_[i], ranks_[i], tags_[i + 1], ranks_[i + 1]}});
    }
  }

 private:
  static constexpr int kHalf = kListLength / 2;

  std::uint32_t ranks_[kHalf] = {};
  std::uint32_t tags_[kHalf] = {};
};

}  // namespace foveal::gpu::indexer
