// A thread block's exact choice of the largest among some ranks.
//
// It finds the cut by a radix search, with a histogram for each digit, and then lists the places
// above the cut in ascending order. It keeps no candidates, so nothing can overflow.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm80/warp_sum.cuh"
#include "core/arithmetic.h"
#include "kernels/indexer/tokens/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens {

class Level {
 public:
  using Rank = std::uint32_t;

  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * tile::kWarpThreads;
  static constexpr int kThreadRanks = 32;                     // a bit of a word for each
  static constexpr int kStepRanks = kThreadRanks * kThreads;  // so many stay in registers
  static constexpr int kDigitBits = 12;
  static constexpr int kBins = 1 << kDigitBits;

  // The `count` ranks that are still in question lie from `low`, and `needed` are to be taken.
  struct alignas(16) Bracket {
    Rank low;
    int needed;
    int count;
  };

  struct Storage {
    Bracket bracket;
    std::uint32_t bins[kBins + 1];  // the one after a digit's last takes all other ranks
    int of_warps[kWarps];
    std::uint16_t chosen[kStepRanks];
  };

  // The whole block calls it, and then synchronises. A level leaves it as clean.
  FOVEAL_DEVICE static void clean(Storage& shared) {
#pragma unroll
    for (int bin = 0; bin < kBins; bin += kThreads) shared.bins[bin + arch::thread_index()] = 0;
  }

  // With `runs`, the ranks are those of the listed runs. A rehearsal reads none, and has one that
  // is larger than the others.
  FOVEAL_DEVICE Level(Storage& shared, const Rank* ranks, int count, const std::uint32_t* runs,
                      bool rehearses)
      : shared_(shared),
        ranks_(ranks),
        runs_(runs),
        rehearses_(rehearses),
        count_(count),
        held_count_(std::min(ceil_div(count, kThreads * kRunKeys) * kRunKeys, int{kThreadRanks})),
        warp_(tile::warp_index()),
        warp_first_(warp_ * held_count_ * tile::kWarpThreads) {}

  // There are more than `topk` ranks. `write(entry, place)` gets each of the best.
  template <class Write>
  FOVEAL_DEVICE void select(int topk, const Write& write) {
    const Bracket cut = find_cut(topk);
    const bool has_ties = cut.count > cut.needed;
    const Rank bound = has_ties ? cut.low : cut.low - 1;
    int written = 0;
    int ties_left = cut.needed;
#pragma unroll 1
    for (int step = 0; step < count_; step += kStepRanks) {
      if (count_ > kStepRanks) [[unlikely]]
        load(step);
      std::uint32_t bits = bits_where([&](Rank rank) { return rank > bound; });
      if (has_ties) [[unlikely]]
        bits |= first_ties(bound, ties_left);
      const int chosen = gather(bits);
#pragma unroll 4
      for (int entry = arch::thread_index(); entry < chosen; entry += kThreads) {
        write(written + entry, place_of(step + shared_.chosen[entry]));
      }
      written += chosen;
      arch::sync_block();
    }
  }

 private:
  static constexpr int kLoadRanks = 4;
  static constexpr int kLoads = kThreadRanks / kLoadRanks;
  static constexpr int kThreadBins = kBins / kThreads;
  static_assert(kThreadBins == 2 * kLoadRanks);

  struct Sums {
    int before;
    int total;
  };

  [[nodiscard]] FOVEAL_DEVICE unsigned place_of(unsigned index) const {
    return runs_ != nullptr ? runs_[index / kRunKeys] * kRunKeys + index % kRunKeys : index;
  }

  // Neighbouring lanes load neighbouring ranks. Past the end they get 0, which is never taken.
  FOVEAL_DEVICE void load(int step) {
    const int first = step + warp_first_ + tile::lane_index() * kLoadRanks;
    const int end =
        rehearses_ ? 0 : std::min(count_, step + warp_first_ + held_count_ * tile::kWarpThreads);
    const auto index_of = [&](int load) { return first + load * kLoadRanks * tile::kWarpThreads; };
    const Rank* sources[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) sources[i] = ranks_ + place_of(index_of(i));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      arch::Bytes16 loaded{};
      if (index_of(i) < end) loaded = arch::load_streaming(sources[i]);
#pragma unroll
      for (int j = 0; j < kLoadRanks; ++j) held_[i * kLoadRanks + j] = loaded.words[j];
    }
    if (rehearses_ && first == 0) held_[0] = ~Rank{0};
  }

  // Over the warps before this one, and over all. The block must synchronise before the next call.
  [[nodiscard]] FOVEAL_DEVICE Sums sum_over_warps(int of_warp) const {
    const int lane = tile::lane_index();
    if (lane == 0) shared_.of_warps[warp_] = of_warp;
    arch::sync_block();
    const int other = lane < kWarps ? shared_.of_warps[lane] : 0;
    return {arch::sum_over_warp(lane < warp_ ? other : 0), arch::sum_over_warp(other)};
  }

  [[nodiscard]] FOVEAL_DEVICE Sums sum_over_threads(int own) const {
    const int earlier = tile::running_sum(own) - own;
    const auto [before, total] = sum_over_warps(arch::sum_over_warp(own));
    return {before + earlier, total};
  }

  // It stops when all of a bracket is needed, or its ranks are equal.
  FOVEAL_DEVICE Bracket find_cut(int topk) {
    Bracket bracket{0, topk, count_};
#pragma unroll 1
    for (int bits = 32; bits > 0 && bracket.count > bracket.needed;) {
      const int shift = std::max(bits - kDigitBits, 0);
      const Rank digits = 1U << (bits - shift);
#pragma unroll 1
      for (int step = 0; step < count_; step += kStepRanks) {
        if (bits == 32 || count_ > kStepRanks) load(step);
#pragma unroll
        for (int i = 0; i < kThreadRanks; ++i) {
          if (i % kRunKeys == 0 && i >= held_count_) break;
          arch::atomic_add(&shared_.bins[std::min((held_[i] - bracket.low) >> shift, digits)], 1);
        }
      }
      arch::sync_block();
      bracket = narrow(bracket, shift, static_cast<int>(digits));
      bits = shift;
    }
    return bracket;
  }

  // To the bin that has the last rank to be taken. The first thread has the highest bins.
  [[nodiscard]] FOVEAL_DEVICE Bracket narrow(const Bracket& bracket, int shift, int digits) const {
    const int first = kBins - (arch::thread_index() + 1) * kThreadBins;
    std::uint32_t* const bins = shared_.bins + first;
    // Half of the lanes take their halves in the other order, so that no banks clash.
    const int swapped = tile::lane_index() & kLoadRanks;
    const arch::Bytes16 halves[] = {arch::load_shared(bins + swapped),
                                    arch::load_shared(bins + (swapped ^ kLoadRanks))};
    const auto count_at = [&](int half, int i) { return static_cast<int>(halves[half].words[i]); };
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLoadRanks; ++i) own += count_at(0, i) + count_at(1, i);
    if (first >= digits) own = 0;
    const int earlier = tile::running_sum(own) - own;
    int needed = bracket.needed - earlier - sum_over_warps(arch::sum_over_warp(own)).before;
    if (needed > 0 && needed <= own) {
      Rank bin = 0;
      Bracket found{};
#pragma unroll
      for (int i = kThreadBins - 1; i >= 0; --i) {
        const int half = i / kLoadRanks;
        const int count =
            swapped != 0 ? count_at(1 - half, i % kLoadRanks) : count_at(half, i % kLoadRanks);
        if (needed > 0) {
          bin = first + i;
          found = {0, needed, count};
        }
        needed -= count;
      }
      shared_.bracket = {bracket.low + (bin << shift), found.needed, found.count};
    }
    arch::store_shared(bins + swapped, {});
    arch::store_shared(bins + (swapped ^ kLoadRanks), {});
    arch::sync_block();
    return shared_.bracket;
  }

  // A bit for each of the warp's ranks. Each lane gets 32 neighbouring ones.
  template <class Test>
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t bits_where(const Test& test) const {
    std::uint32_t as_held = 0;
#pragma unroll
    for (int i = 0; i < kThreadRanks; ++i) {
      if (i % kRunKeys == 0 && i >= held_count_) break;
      if (test(held_[i])) as_held |= 1U << i;
    }
    const int lane = tile::lane_index();
    std::uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const std::uint32_t other = arch::shuffle(as_held, lane % kLoadRanks * kLoads + i);
      bits = arch::funnel_shift_right(bits, other >> (lane & -kLoadRanks), kLoadRanks);
    }
    return bits;
  }

  // Those bits for the block's first `left` ranks that equal `tie`, which it takes from `left`.
  FOVEAL_DEVICE std::uint32_t first_ties(Rank tie, int& left) const {
    const std::uint32_t ties = bits_where([&](Rank rank) { return rank == tie; });
    const auto [before, total] = sum_over_threads(arch::count_bits(ties));
    std::uint32_t later = ties;
#pragma unroll 1
    for (int own = left - before; own > 0 && later != 0; --own) later &= later - 1;
    left -= total;
    arch::sync_block();
    return ties ^ later;
  }

  // Lists the block's bits in `chosen`, and counts them.
  [[nodiscard]] FOVEAL_DEVICE int gather(std::uint32_t bits) const {
    const auto [before, total] = sum_over_threads(arch::count_bits(bits));
    const int first = warp_first_ + tile::lane_index() * kThreadRanks;
    std::uint16_t* next = shared_.chosen + before;
#pragma unroll
    for (int i = 0; i < kThreadRanks; ++i) {
      if ((bits >> i & 1U) != 0) *next++ = static_cast<std::uint16_t>(first + i);
    }
    arch::sync_block();
    return total;
  }

  Storage& shared_;
  const Rank* ranks_;
  const std::uint32_t* runs_;
  bool rehearses_;
  int count_;
  int held_count_;  // by each thread; few ranks are spread over all warps
  int warp_;
  int warp_first_;
  Rank held_[kThreadRanks] = {};
};

}  // namespace foveal::gpu::indexer::tokens
