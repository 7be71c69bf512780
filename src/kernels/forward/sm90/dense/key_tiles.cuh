// The tiles of keys that a work item visits, from its last key back to its first.
//
// Tiles are aligned to the item's last key, so a causal diagonal costs one masked tile at any
// offset, and only the final tile can be partial. With a mask, empty tiles are skipped. FP8 tiles
// end on a whole group of values instead, and paged ones on a whole box.
//
// An invariant call's tiles are anchored: they start at multiples of their size, and none goes out
// of turn. A row then meets its keys in the same order and columns in any item, and a tile of which
// it sees nothing leaves its sums as they were.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/key_bits.h"
#include "tile/long_sum.cuh"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// A whole warp runs it. An item with nothing to see gets one tile that lies before its keys.
template <class Shared, bool Masked>
class KeyTiles {
 public:
  // Tiles end on a multiple of `alignment`, a power of two, unless they are anchored.
  FOVEAL_DEVICE KeyTiles(const Params& params, const Work& work, int alignment, bool anchored)
      : params_(params),
        work_(work),
        alignment_(anchored ? kTileKeys & -kTileKeys : alignment),
        upcoming_(anchored ? round_up<unsigned>(work.key_end, kTileKeys) : aligned(work.key_end)),
        classified_from_(upcoming_) {
    if (work.key_end == work.key_begin || !advance()) {
      upcoming_ = aligned(work.key_begin - alignment_ + 1) - kTileKeys;
      unvisited_ = 0;
      classified_from_ = work.key_begin;
    } else if (anchored) {
      return;
    } else if (kOpensAtDiagonal && upcoming_ > diagonal()) {
      upcoming_ = opener_ = upcoming_ - round_up(upcoming_ - diagonal(), int{kTileKeys});
    } else if constexpr (kOpensBelowDiagonal && !Shared::kAlibi) {
      int clear = upcoming_;
      while (clear + kTileKeys > work.window_end) clear -= kTileKeys;
      if (clear != upcoming_ && clear >= work.key_begin) upcoming_ = opener_ = clear;
    }
  }

  // Call it until a note says kLast.
  FOVEAL_DEVICE TileNote next() {
    TileNote note{.first_key = upcoming_, .flags = upcoming_flags_};
    const int clear_end =
        alignment_ > 1 ? std::min(work_.window_end, work_.key_end) : work_.window_end;
    const bool edge =
        note.first_key < std::max(work_.key_begin, work_.window_begin + work_.tokens - 1) ||
        note.first_key + kTileKeys > clear_end || work_.live_tokens < work_.tokens;
    if (edge) note.flags |= TileNote::kEdge;
    if (needs_exact_maximum(note.flags) || bends(note.first_key)) note.flags |= TileNote::kExact;
    if constexpr (Shared::kFp8) {
      constexpr int kRunTiles = ceil_div(tile::kFp8RunKeys, kTileKeys);
      if (tiles_ > 0 && tiles_ % kRunTiles == 0) note.flags |= TileNote::kNewRun;
      note.flags |= tiles_++ << TileNote::kCountShift;
    }
    if (!advance()) note.flags |= TileNote::kLast;
    return note;
  }

  [[nodiscard]] FOVEAL_DEVICE int upcoming() const { return upcoming_; }

  // Whether the planner should be finding the next item by the time of this tile.
  [[nodiscard]] FOVEAL_DEVICE bool nears_end(const TileNote& note) const {
    if (kOpensAtDiagonal && note.first_key == opener_) return false;
    return (note.flags & TileNote::kLast) != 0 ||
           note.first_key - work_.key_begin <= kNoticeTiles * kTileKeys;
  }

  // Bit i says whether the value of key first + 8 * i may be used.
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t real_keys(int first) const {
    return tile::every_eighth_bit(summary_row(params_.mask_summary.real), first);
  }

 private:
  static constexpr int kTileKeys = Shared::kTileKeys;
  // With more rows than a tile has keys, some see none of a diagonal's first tile, and would fail
  // the next against their stale maximum. A whole tile goes first instead.
  static constexpr bool kOpensBelowDiagonal =
      !Masked && Shared::kWarpgroups * tile::kWarpgroupRows > kTileKeys;
  // Logits tend to peak near a query's own position, and under ALiBi they must. That tile goes
  // first, or the maximum would rise with each that led up to it.
  static constexpr bool kOpensAtDiagonal = !Masked && !Shared::kFp8;
  static constexpr bool kHasOpener = kOpensBelowDiagonal || kOpensAtDiagonal;
  // Long enough for the planner to draw a ticket and read a sequence's lengths.
  static constexpr int kNoticeTiles = 2;

  [[nodiscard]] FOVEAL_DEVICE int aligned(int key) const {
    return (key + alignment_ - 1) & -alignment_;
  }

  [[nodiscard]] FOVEAL_DEVICE int last_position() const {
    return work_.position + work_.tokens - 1;
  }

  // Without ALiBi, only rows that lie among the keys and see the last of them start there.
  [[nodiscard]] FOVEAL_DEVICE int diagonal() const {
    if (Shared::kAlibi) return std::max(last_position(), work_.key_begin);
    const bool is_open = work_.position >= work_.key_begin && work_.window_end >= work_.key_end;
    return is_open ? work_.position + work_.tokens / 2 : kMaxTokens;
  }

  // Whether ALiBi's term is no tile::Ramp here, since some row has keys on both its sides.
  [[nodiscard]] FOVEAL_DEVICE bool bends(int first_key) const {
    return Shared::kAlibi && first_key < last_position() &&
           first_key + kTileKeys - 1 > work_.position;
  }

  // A stale maximum copes with hidden scores only with no cap, and in rows that have seen a key.
  [[nodiscard]] FOVEAL_DEVICE bool needs_exact_maximum(int flags) const {
    const bool capped = params_.scale.capped();
    if (params_.exact_maximum || ((Shared::kFp8 || Shared::kAlibi) && capped)) return true;
    if (Masked && (flags & TileNote::kMasked) != 0 &&
        (Shared::kPlainScores || params_.mask_summary.bias.data != nullptr)) {
      return true;
    }
    return (flags & (TileNote::kEdge | TileNote::kMasked)) != 0 &&
           (capped || work_.live_tokens < work_.tokens);
  }

  [[nodiscard]] FOVEAL_DEVICE const std::uint32_t* summary_row(const tile::KeyBits& bits) const {
    return bits.row(
        work_.q_batch,
        static_cast<int>(static_cast<unsigned>(work_.first_token) / params_.plan.block_tokens),
        static_cast<int>(static_cast<unsigned>(work_.first_head) / params_.plan.packed_heads));
  }

  FOVEAL_DEVICE bool advance() {
    if constexpr (Masked) {
      return advance_to_seen_tile();
    } else {
      if (kHasOpener && upcoming_ == opener_) upcoming_ = aligned(work_.key_end);
      upcoming_ -= kTileKeys;
      if (kHasOpener && upcoming_ == opener_) upcoming_ -= kTileKeys;
      return upcoming_ + kTileKeys > work_.key_begin;
    }
  }

  FOVEAL_DEVICE bool advance_to_seen_tile() {
    while (unvisited_ == 0) {
      if (classified_from_ <= work_.key_begin) return false;
      classify_next_tiles();
    }
    const int lane = arch::lowest_bit(unvisited_);
    unvisited_ &= unvisited_ - 1;
    upcoming_ = classified_from_ + (tile::kWarpThreads - 1 - lane) * kTileKeys;
    upcoming_flags_ = arch::shuffle(lane_flags_, lane);
    return true;
  }

  // Each lane looks at one tile.
  FOVEAL_DEVICE void classify_next_tiles() {
    const int first_key = classified_from_ - (tile::lane_index() + 1) * kTileKeys;
    classified_from_ -= tile::kWarpThreads * kTileKeys;
    const tile::MaskSummary& summary = params_.mask_summary;
    const bool seen =
        first_key + kTileKeys > work_.key_begin && some_key_has(summary.seen, true, first_key);
    unvisited_ = arch::ballot(seen);
    lane_flags_ = 0;
    if (!seen) return;
    // A loop, since the loader has no registers to keep both rows' addresses in.
#pragma unroll 1
    for (int flag = TileNote::kMasked; flag <= TileNote::kHoles; flag *= 2) {
      if (some_key_has(flag == TileNote::kMasked ? summary.unchanged : summary.real, false,
                       first_key))
        lane_flags_ |= flag;
    }
  }

  // Among the keys of a tile that are loaded.
  [[nodiscard]] FOVEAL_DEVICE bool some_key_has(const tile::KeyBits& rows, bool bit,
                                                int first_key) const {
    const std::uint32_t* const row = summary_row(rows);
    // FP8 values are loaded in whole groups, so a hole just before the item's keys counts too.
    const int group = Shared::kFp8 && !bit ? kGroupKeys : 1;
    std::uint32_t found = 0;
#pragma unroll 2
    for (int first = first_key; first < first_key + tile::kSpanWords; ++first) {
      const std::uint32_t bits = tile::every_eighth_bit(row, first);
      found |= (bit ? bits : ~bits) & tile::every_eighth_from(first, work_.key_begin & -group);
    }
    return (found & ~0U >> (32 - kTileKeys / 8)) != 0;
  }

  const Params& params_;
  const Work& work_;
  int alignment_;
  int upcoming_;  // the first key of the tile that `next` returns
  int upcoming_flags_ = 0;
  int classified_from_;
  std::uint32_t unvisited_ = 0;  // a bit for each lane whose tile is still to come
  int lane_flags_ = 0;
  int tiles_ = 0;
  int opener_ = std::numeric_limits<int>::min();  // the tile that went first, out of turn
};

}  // namespace foveal::gpu::dense
