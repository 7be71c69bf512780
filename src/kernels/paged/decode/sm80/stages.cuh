// Which stages of keys a block reads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/decode/sm80/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

struct Stage {
  int first_key;
  std::uint32_t tokens;  // a bit for each of the tile's tokens that lists its block
  int page;              // only with lists
};

// They come in rounds, and each split has an even part of every round. Without lists there is one
// round. With lists, a round takes the next entries of the tile's tokens, a thread for each, and
// keeps the blocks that no earlier entry names.
template <class S>
class Stages {
 public:
  // The request's length need not be in `share` yet.
  FOVEAL_DEVICE Stages(const Params& params, const Share& share, Storage<S>& storage)
      : params_(params),
        share_(share),
        storage_(storage),
        entries_(share.item.tile.rows.count * params.problem.lists.length),
        own_entry_(load_entry(0)) {}

  [[nodiscard]] FOVEAL_DEVICE bool listed() const { return params_.problem.lists.length > 0; }

  // A round is named by its first entry.
  [[nodiscard]] FOVEAL_DEVICE bool has_round(int round) const { return round < entries_; }

  // Returns how many stages this block has in the round. All its threads call this.
  FOVEAL_DEVICE int begin_round(int round) {
    int all = 0;
    if (listed()) {
      all = gather_blocks(round) * kBlockStages;
      first_ = 0;
    } else {
      const Span keys = tile_keys(params_, share_.item.tile);
      first_ = static_cast<unsigned>(keys.begin) / S::kStageKeys;
      all = ceil_div<unsigned>(keys.end, S::kStageKeys) - first_;
    }
    const Item& item = share_.item;
    const int skipped = item.stages_before(item.split, all);
    first_ += skipped;
    return item.stages_before(item.split + 1, all) - skipped;
  }

  FOVEAL_DEVICE Stage operator[](int index) const {
    const unsigned stage = first_ + index;
    if (!listed()) return {static_cast<int>(stage * S::kStageKeys), ~0U, -1};
    const ListedBlock block = storage_.blocks[stage / kBlockStages];
    const unsigned first_key = (block.number_and_tokens >> kMostListTokens) * kListBlockKeys;
    return {static_cast<int>(first_key + stage % kBlockStages * S::kStageKeys),
            block.number_and_tokens & kTokenBits, block.page};
  }

 private:
  static constexpr int kBlockStages = kListBlockKeys / S::kStageKeys;
  static constexpr std::uint32_t kTokenBits = (1U << kMostListTokens) - 1;
  static constexpr std::uint32_t kInEarlierRound = kTokenBits + 1;
  static constexpr int kPlaceBits = 8;  // of an entry in its round
  static constexpr int kScannedAtOnce = 16;

  struct Entry {
    int token;
    int place;  // in the token's list
    bool exists;
    StoredIndex value;
  };

  [[nodiscard]] FOVEAL_DEVICE Entry load_entry(int round) const {
    const BlockLists& lists = params_.problem.lists;
    const int index = round + arch::thread_index();
    const bool exists = arch::thread_index() < kRoundEntries && index < entries_;
    const int token = index / params_.list_length;
    const int place = index % params_.list_length;
    const std::int64_t offset =
        lists.strides.offset(0, share_.item.tile.rows.first + token, share_.kv_head) +
        place * lists.entries.stride;
    return {exists ? token : 0, place, exists, StoredIndex::load(lists.entries, offset, exists)};
  }

  // -1 if the entry's token sees no key in it.
  [[nodiscard]] FOVEAL_DEVICE int block_of(const Entry& entry) const {
    const Span keys = visible_keys(params_, share_.item.tile, entry.token);
    const int block = entry.value.below(ceil_div<unsigned>(keys.end, kListBlockKeys));
    return is_live(entry) && (block + 1) * kListBlockKeys > keys.begin ? block : -1;
  }

  // Whether it means anything.
  [[nodiscard]] FOVEAL_DEVICE bool is_live(const Entry& entry) const {
    const int keys = visible_keys(params_, share_.item.tile, entry.token).end;
    const int earlier = params_.problem.lists.stops_at_live_count ? entry.place : 0;
    return earlier < static_cast<int>(ceil_div<unsigned>(keys, kListBlockKeys));
  }

  // Adds `bits` to the marks of the round's first entry that names `block`, if there is one.
  FOVEAL_DEVICE void mark(int block, std::uint32_t bits, int count) {
    ListTable& table = storage_.table;
    const std::uint32_t wanted = static_cast<std::uint32_t>(block) << kPlaceBits;
    std::uint32_t place = ~0U;  // any other block's difference is too large, or wraps
#pragma unroll 1
    for (int first = 0; first < count; first += kScannedAtOnce) {
#pragma unroll
      for (int i = 0; i < kScannedAtOnce; i += 4) {
        const arch::Bytes16 names = arch::load_shared(&table.names[first + i]);
        std::uint32_t nearest = names.words[0] - wanted;
#pragma unroll
        for (int j = 1; j < 4; ++j) nearest = std::min(nearest, names.words[j] - wanted);
        place = std::min(place, nearest);
      }
    }
    if (block >= 0 && place < kRoundEntries) arch::atomic_or(&table.marks[place], bits);
  }

  // Leaves the round's blocks in `storage_.blocks`, and returns their number.
  FOVEAL_DEVICE int gather_blocks(int round) {
    const PagedBatch& batch = params_.problem.batch;
    ListTable& table = storage_.table;
    const int thread = arch::thread_index();
    if (round > 0) own_entry_ = load_entry(round);
    const int block = block_of(own_entry_);
    const StoredIndex page = StoredIndex::load(
        batch.table, share_.item.request * batch.table_stride + block * batch.table.stride,
        block >= 0);
    table.names[thread] = static_cast<std::uint32_t>(block) << kPlaceBits | thread;
    table.marks[thread] = 0;
    const bool wide = params_.problem.lists.entries.wide != nullptr;
    params_.log.record_if(own_entry_.exists && is_live(own_entry_) &&
                              own_entry_.value.reaches(wide, batch.table_columns),
                          audit::Fault::paged_blocks);
    arch::sync_block();

    const int count = std::min(entries_ - round, int{kRoundEntries});
    mark(block, 1U << own_entry_.token, count);
    if (entries_ > kRoundEntries) [[unlikely]] {
#pragma unroll 1
      for (int other = 0; has_round(other); other += kRoundEntries) {
        const Entry entry = load_entry(other);
        mark(block_of(entry), other < round ? kInEarlierRound : 1U << entry.token, count);
      }
    }
    arch::sync_block();

    int total = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += tile::kWarpThreads) {
      const std::uint32_t marks = table.marks[first + tile::lane_index()];
      const bool kept = marks != 0 && marks < kInEarlierRound;
      const std::uint32_t lanes = arch::ballot(kept);
      if (kept && first + tile::lane_index() == thread) {
        storage_.blocks[total + arch::count_bits(lanes & ((1U << tile::lane_index()) - 1))] = {
            static_cast<std::uint32_t>(block) << kMostListTokens | marks, page.below(batch.pages)};
      }
      total += arch::count_bits(lanes);
    }
    arch::sync_block();
    return total;
  }

  const Params& params_;
  const Share& share_;
  Storage<S>& storage_;
  int entries_;
  Entry own_entry_;
  int first_ = 0;
};

}  // namespace foveal::gpu::paged::decode::sm80
