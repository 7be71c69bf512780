// A warp's search for the best kListLength of any number of candidates.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/indexer/params.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

inline constexpr int kLaneCandidates = 8;
inline constexpr int kChunkCandidates = kLaneCandidates * tile::kWarpThreads;

// A candidate's place among others in shared memory. They are read a list's length at a time.
FOVEAL_DEVICE int count_better(const Candidate* others, int count, Candidate own) {
  int better[2] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += kListLength) {
#pragma unroll
    for (int i = 0; i < kListLength; i += 2) {
      const auto pair = tile::load_vector<2>(others + first + i);
      better[0] += pair.elements[0] > own ? 1 : 0;
      better[1] += pair.elements[1] > own ? 1 : 0;
    }
  }
  return better[0] + better[1];
}

// Nothing is sorted. The 16th best of the lanes' best candidates is a bar that only a few reach,
// and each of those then counts the ones above it.
class Shortlist {
 public:
  // Only kListLength lanes reach the bar, each with at most its new candidates and an old one.
  static constexpr int kMostFinalists = kListLength * (kLaneCandidates + 1);

  struct alignas(16) Pool {
    Candidate entries[kMostFinalists + kListLength];
  };

  // Both are in shared memory.
  FOVEAL_DEVICE Shortlist(List& best, Pool& pool) : best_(best.entries), pool_(pool.entries) {}

  // No candidate but 0 comes twice.
  template <int Count>
  FOVEAL_DEVICE void offer(const Candidate (&fresh)[Count]) const {
    const int lane = tile::lane_index();
    const Candidate old = lane < kListLength ? best_[lane] : 0;
    const Candidate worst = best_[kListLength - 1];
    Candidate top = fresh[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) top = std::max(top, fresh[i]);
    if (!arch::any_lane(top > worst)) return;
    Candidate bar = std::max(worst, Candidate{1});
    if constexpr (Count > 1) bar = std::max(bar, bar_of(std::max(top, old)));

    int count = 0;
#pragma unroll
    for (int i = 0; i <= Count; ++i) {
      const Candidate next = i < Count ? fresh[i % Count] : old;
      const std::uint32_t reached = arch::ballot(next >= bar);
      const int place = count + arch::count_bits(reached & ((1U << lane) - 1));
      // Falling offsets can garble the lists, and then the limit is needed.
      if (next >= bar && place < kMostFinalists) pool_[place] = next;
      count += arch::count_bits(reached);
    }
    keep_best(std::min(count, int{kMostFinalists}));
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE Candidate bar_of(Candidate top) const {
    pool_[tile::lane_index()] = top;
    arch::sync_warp();
    const std::uint32_t holder =
        arch::ballot(count_better(pool_, tile::kWarpThreads, top) == kListLength - 1);
    arch::sync_warp();
    return holder != 0 ? arch::shuffle(top, arch::lowest_bit(holder)) : 0;
  }

  FOVEAL_DEVICE void keep_best(int count) const {
    const int lane = tile::lane_index();
    if (lane < kListLength) pool_[count + lane] = 0;
    arch::sync_warp();
#pragma unroll 1
    for (int index = lane; index < count; index += tile::kWarpThreads) {
      const Candidate own = pool_[index];
      const int place = count_better(pool_, count, own);
      if (place < kListLength) best_[place] = own;
    }
    arch::sync_warp();
  }

  Candidate* best_;
  Candidate* pool_;
};

}  // namespace foveal::gpu::indexer
