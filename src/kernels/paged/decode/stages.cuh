// Which stages of keys a block reads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/paged/decode/params.h"
#include "kernels/paged/decode/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode {

struct Stage {
  int first_key;
  std::uint32_t tokens;
};

// They come in rounds, and each split has an even part of every round. Without lists there is one
// round. With lists, a round takes an entry for each thread, and keeps the blocks that no earlier
// entry of the tile names.
template <int StageKeys>
class Stages {
 public:
  FOVEAL_DEVICE Stages(const Params& params, const Share& share, ListStorage& list)
      : params_(params),
        share_(share),
        list_(list),
        keys_{visible_keys(params.problem, share.piece.tile, 0).begin,
              share.piece.tile.key_end(share.piece.tile.rows.count - 1)},
        entries_(share.piece.tile.rows.count * params.problem.lists.length) {}

  // No row of the tile sees any other.
  [[nodiscard]] FOVEAL_DEVICE KeyRange keys() const { return keys_; }

  [[nodiscard]] FOVEAL_DEVICE int rounds() const {
    return listed() ? ceil_div(entries_, kThreads) : 1;
  }

  // Returns how many stages this block has in the round. All its threads call this.
  FOVEAL_DEVICE int begin_round(int round) {
    first_ = listed() ? 0 : keys_.begin / StageKeys;
    const unsigned all =
        listed() ? gather_blocks(round) * kBlockStages : ceil_div(keys_.end, StageKeys) - first_;
    const unsigned split = share_.piece.split;
    const unsigned fewest = all / share_.piece.splits;
    const unsigned longer_splits = all % share_.piece.splits;
    first_ += split * fewest + std::min(split, longer_splits);
    return fewest + (split < longer_splits ? 1 : 0);
  }

  FOVEAL_DEVICE Stage operator[](int index) const {
    const unsigned stage = first_ + index;
    if (!listed()) return {static_cast<int>(stage * StageKeys), ~0U};
    const std::uint32_t entry = list_.entries[stage / kBlockStages];
    const unsigned block = entry >> kMostListTokens;
    return {static_cast<int>(block * kListBlockKeys + stage % kBlockStages * StageKeys),
            entry & kTokenBits};
  }

 private:
  // An entry is a block's number, and below it a bit for each token that lists the block.
  static constexpr std::uint32_t kTokenBits = (1U << kMostListTokens) - 1;
  static constexpr std::uint32_t kNoEntry = ~kTokenBits;
  static constexpr int kBlockStages = kListBlockKeys / StageKeys;

  [[nodiscard]] FOVEAL_DEVICE bool listed() const { return params_.problem.lists.present(); }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t read_entry(int index) const {
    if (index >= entries_) return kNoEntry;
    const Request& tile = share_.piece.tile;
    const int token = index / params_.list_length;
    const KeyRange visible = visible_keys(params_.problem, tile, token);
    const int block = params_.problem.lists.block(tile.rows.first + token, share_.kv_head,
                                                  index % params_.list_length, visible.end);
    if (block < visible.begin / kListBlockKeys) return kNoEntry;
    return static_cast<std::uint32_t>(block) << kMostListTokens | 1U << token;
  }

  // Leaves the round's blocks in `list_.entries`, and returns their number.
  FOVEAL_DEVICE int gather_blocks(int round) {
    const int thread = arch::thread_index();
    std::uint32_t mine = kNoEntry;
    bool repeated = false;
#pragma unroll 1
    for (int turn = 0; turn < rounds(); ++turn) {
      const int other = round + turn < rounds() ? round + turn : round + turn - rounds();
      const std::uint32_t entry = read_entry(other * kThreads + thread);
      if (turn == 0) mine = entry;
      list_.entries[thread] = entry;
      arch::sync_block();
      const int count = std::min(entries_ - other * kThreads, int{kThreads});
      const int earlier = (round - other) * kThreads + thread;
#pragma unroll 1
      for (int first = 0; first < count; first += 16) {
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
          const arch::Bytes16 others = arch::load_shared(&list_.entries[first + i]);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const bool same = (others.words[j] ^ mine) <= kTokenBits;
            mine |= same ? others.words[j] : 0;
            repeated |= same && first + i + j < earlier;
          }
        }
      }
      arch::sync_block();
    }
    return compact(mine, mine != kNoEntry && !repeated);
  }

  FOVEAL_DEVICE int compact(std::uint32_t entry, bool kept) {
    const int own_warp = arch::thread_index() / tile::kWarpThreads;
    const std::uint32_t lanes = arch::ballot(kept);
    if (tile::lane_index() == 0) list_.counts[own_warp] = arch::count_bits(lanes);
    arch::sync_block();
    int place = arch::count_bits(lanes & ((1U << tile::lane_index()) - 1));
    int total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      place += warp < own_warp ? list_.counts[warp] : 0;
      total += list_.counts[warp];
    }
    if (kept) list_.entries[place] = entry;
    arch::sync_block();
    return total;
  }

  const Params& params_;
  const Share& share_;
  ListStorage& list_;
  KeyRange keys_;
  int entries_;
  int first_ = 0;
};

}  // namespace foveal::gpu::paged::decode
