// What a consumer warp does with a block's 16 scores. Two lanes hold each, and own its row.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/nan_max.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/select/candidate.cuh"
#include "kernels/paged/select/params.h"
#include "kernels/paged/select/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::select {

// Of the four lanes that share two rows of a fragment, the even ones own the first.
FOVEAL_DEVICE int own_row() { return tile::fragment_row(tile::lane_index() % 2); }
FOVEAL_DEVICE bool is_first_owner() { return (tile::lane_index() & 2) == 0; }
constexpr int first_owner(int row) { return (row & 7) * tile::kRowLanes + (row >> 3); }

FOVEAL_DEVICE float own_row_max(const tile::Accumulator<kListBlockKeys>& products) {
  constexpr int kGroups = tile::Accumulator<kListBlockKeys>::kGroups;
  float maxima[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) maxima[i] = products.at(i / 2, 0, i % 2);
#pragma unroll
  for (int i = 4; i < 4 * kGroups; ++i)
    maxima[i % 4] = arch::max_or_nan(maxima[i % 4], products.values[i]);
  const float first = arch::max_or_nan(maxima[0], maxima[1]);
  const float second = arch::max_or_nan(maxima[2], maxima[3]);
  const bool odd = tile::lane_index() % 2 != 0;
  const float half =
      arch::max_or_nan(odd ? second : first, arch::shuffle_xor(odd ? first : second, 1));
  return arch::max_or_nan(half, arch::shuffle_xor(half, 2));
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

// Writes the staged scores from block `first`, a row's side by side. This lane's row starts
// `own_offset` after `scores`, and stops at block `own_end`.
FOVEAL_DEVICE void store_staged(const StagedScores& staged, int first, float* scores,
                                std::int64_t stride, std::int64_t own_offset, int own_end) {
  constexpr int kRowsAtOnce = tile::kWarpThreads / StagedScores::kBlocks;
  const int lane = tile::lane_index();
  const int column = lane % StagedScores::kBlocks;
  float* const column_scores = scores + (first + column) * stride;
  arch::sync_warp();
#pragma unroll
  for (int done = 0; done < tile::kWarpRows; done += kRowsAtOnce) {
    const int row = done + lane / StagedScores::kBlocks;
    const int owner = first_owner(row);
    float* const target = column_scores + arch::shuffle(own_offset, owner);
    const float score = staged.scores[row][column];
    if (first + column < arch::shuffle(own_end, owner)) *target = score;
  }
  arch::sync_warp();
}

}  // namespace foveal::gpu::paged::select
