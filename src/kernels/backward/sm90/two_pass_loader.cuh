// The two-pass kernel's shared memory, and the warp that fills it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

template <class T, int HeadDim>
struct TwoPassStorage {
  using Element = T;
  using Pair = TilePair<T, HeadDim>;
  static constexpr int kHeadDim = HeadDim;
  static constexpr bool kWide = HeadDim > kMostPairedHead;
  static constexpr int kThreads = (kWide ? 3 : 2) * tile::kWarpgroupThreads;
  static constexpr int kSlots = HeadDim <= 64 ? 6 : 3;

  Pair slots[kSlots];
  Note notes[kSlots];
  tile::Ring<kSlots> ring;
  // These come with the own rows.
  OwnRows rows;
  Band band;
  Source place;
};

// The own rows arrive in the last slot. Queries move to registers and give it back, unless wide.
template <class Shared, bool OwnsKeys>
class StepCursor {
 public:
  using Place = tile::RingCursor<Shared::kSlots>;
  static constexpr int kOwnSlot = Shared::kSlots - 1;

  FOVEAL_DEVICE Place take() {
    const auto at = cursor_.take();
    return {at.slot, at.lap_parity ^ (at.slot == kOwnSlot ? 1 : 0)};
  }

 private:
  tile::RingCursor<Shared::kSlots - (OwnsKeys || Shared::kWide ? 1 : 0)> cursor_;
};

template <class Shared, bool OwnsKeys>
class TwoPassLoader {
 public:
  FOVEAL_DEVICE TwoPassLoader(const TwoPassParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run(int item) {
    const int own_head = start(item);
    const int heads = OwnsKeys ? params_.group_heads : 1;
    for (int i = 0; i < heads; ++i) {
      // A step is of one head.
      if (holding_) send(0);
      source_.head = OwnsKeys ? own_head * heads + i : own_head / params_.group_heads;
      walk(OwnsKeys ? source_.head : own_head);
    }
    if (holding_) return send(Note::kLast);
    // An item without steps gets an empty one. It is hidden, since the own rows may hold NaN.
    hold({}, true);
    send(Note::kLast | Note::kEdge);
  }

 private:
  using Cursor = StepCursor<Shared, OwnsKeys>;

  [[nodiscard]] FOVEAL_DEVICE bool has_pattern() const { return params_.marks.columns != nullptr; }

  [[nodiscard]] FOVEAL_DEVICE std::int64_t mark_index(int head, int query_tile) const {
    return params_.marks.index(source_.batch * params_.problem.heads + head, query_tile);
  }

  // The tile's keys that are not padding.
  [[nodiscard]] FOVEAL_DEVICE Span real_keys(int tile_idx) const {
    const TokenRange keys = params_.problem.blocks.keys_of(tile_idx / params_.marks.column_tiles,
                                                           params_.problem.kv_tokens);
    return span_of_tile(tile_idx).within({keys.first, keys.first + keys.count});
  }

  // Loads the own rows, and returns their head.
  FOVEAL_DEVICE int start(int item) {
    const TileSlots& slots = OwnsKeys ? params_.key_slots : params_.query_slots;
    const int heads = OwnsKeys ? params_.problem.kv_heads : params_.problem.heads;
    const int unit = item / slots.entry_slots();
    const int slot = item % slots.entry_slots();
    // Under a causal mask, the first keys and the last queries take longest.
    const TilePlace place =
        slots.locate(unit / heads, OwnsKeys ? slot : slots.entry_slots().value() - 1 - slot);
    const Sides sides = Sides::of(params_.problem, place.sequence);
    const Side& own = OwnsKeys ? sides.keys : sides.queries;
    const Side& other = OwnsKeys ? sides.queries : sides.keys;
    const Source target{own.batch, own.first_token, unit % heads};
    source_ = {other.batch, other.first_token, 0};
    own_tile_ = place.tile_idx;

    OwnRows rows{.owned = span_of_tile(own_tile_).within({0, own.tokens})};
    rows.counted = own.counted.within(rows.owned);
    if (has_pattern()) {
      const Span real =
          OwnsKeys ? real_keys(own_tile_) : params_.marks.busy[mark_index(target.head, own_tile_)];
      rows.counted = real.within(rows.counted);
    }
    reach_ = own.band.reach(rows.counted).within(other.counted);
    clear_ = own.band.common_reach(rows.counted);

    Note& note = shared_.notes[Cursor::kOwnSlot];
    arch::Barrier& full = shared_.ring.full[Cursor::kOwnSlot];
    if (arch::elect_one()) {
      arch::arrive_expecting(full, sizeof(typename Shared::Pair));
      load_rows<kTileTokens>(shared_.slots[Cursor::kOwnSlot], 0,
                             OwnsKeys ? params_.key_tiles : params_.query_tiles, target,
                             rows.counted, full);
      shared_.rows = rows;
      shared_.band = own.band;
      shared_.place = target;
    }
    if constexpr (!OwnsKeys) {
      note.set_terms(load_terms(params_.terms, target, piece_of(rows.counted)));
    }
    post(note, {}, 0, full);
    return target.head;
  }

  // The part of the other side's tile that the own rows meet.
  [[nodiscard]] FOVEAL_DEVICE Span met_in(int query_head, int tile_idx) const {
    const Span span = span_of_tile(tile_idx).within(reach_);
    if (!has_pattern() || span.size() == 0) return span;
    const TileMarks& marks = params_.marks;
    const std::int64_t index = mark_index(query_head, OwnsKeys ? tile_idx : own_tile_);
    const Span real = OwnsKeys ? marks.busy[index] : real_keys(tile_idx);
    return marks.chose(index, (OwnsKeys ? own_tile_ : tile_idx) / marks.column_tiles)
               ? real.within(span)
               : Span{};
  }

  // Each lane looks at one of the next 32 tiles. Short ones are packed, in pieces.
  FOVEAL_DEVICE void walk(int query_head) {
    Span packed;
    int pieces = 0;
    for (int first = reach_.begin / kTileTokens; first * kTileTokens < reach_.end;
         first += tile::kWarpThreads) {
      const Span own = met_in(query_head, first + tile::lane_index());
      for (std::uint32_t lanes = arch::ballot(own.size() > 0); lanes != 0; lanes &= lanes - 1) {
        const int lane = arch::lowest_bit(lanes);
        Span rest{arch::shuffle(own.begin, lane), arch::shuffle(own.end, lane)};
        if (rest.size() > kTileTokens - kPieceTokens) {
          hold(rest, true);
          continue;
        }
        for (; rest.size() > 0; rest.begin += kPieceTokens) {
          if (tile::lane_index() / kPieceLanes == pieces) {
            packed = {rest.begin, std::min(rest.end, rest.begin + kPieceTokens)};
          }
          if (++pieces < kTilePieces) continue;
          hold(packed, false);
          packed = {};
          pieces = 0;
        }
      }
    }
    if (pieces > 0) hold(packed, false);
  }

  // A step waits for the next, so that the last can say so. Its terms travel meanwhile.
  FOVEAL_DEVICE void hold(Span span, bool adjacent) {
    if (holding_) send(0);
    holding_ = true;
    adjacent_ = adjacent;
    piece_ = adjacent ? piece_of(span) : span;
    if constexpr (OwnsKeys) terms_ = load_terms(params_.terms, source_, piece_);
  }

  FOVEAL_DEVICE void send(int flags) {
    holding_ = false;
    // Idle terms hide missing queries. Missing keys need the mask.
    const bool edge =
        leaves(piece_, clear_) || (!OwnsKeys && arch::any_lane(piece_.size() < kPieceTokens));
    const auto span_of = [&](int piece_idx) {
      const int lane = piece_idx * kPieceLanes;
      return Span{arch::shuffle(piece_.begin, lane), arch::shuffle(piece_.end, lane)};
    };
    const Span last = span_of(kTilePieces - 1);
    const auto at = cursor_.take();
    auto& slot = shared_.slots[at.slot];
    arch::Barrier& full = shared_.ring.full[at.slot];
    shared_.ring.wait_empty(at);
    if (arch::elect_one()) {
      arch::arrive_expecting(full, sizeof(slot));
      if (adjacent_) {
        load_rows<kTileTokens>(slot, 0, OwnsKeys ? params_.query_tiles : params_.key_tiles, source_,
                               last, full);
      }
    }
#pragma unroll 1
    for (int piece_idx = 0; piece_idx < (adjacent_ ? 0 : kTilePieces); ++piece_idx) {
      const Span span = span_of(piece_idx);
      if (!arch::elect_one()) continue;
      load_rows<kPieceTokens>(slot, piece_idx * kPieceTokens,
                              OwnsKeys ? params_.query_pieces : params_.key_pieces, source_, span,
                              full);
    }
    Note& note = shared_.notes[at.slot];
    if constexpr (OwnsKeys) note.set_terms(terms_);
    post(note, piece_, flags | (edge ? Note::kEdge : 0), full);
  }

  const TwoPassParams& params_;
  Shared& shared_;
  Cursor cursor_;
  Source source_{};
  int own_tile_ = 0;
  Span reach_;  // of the other side: what some own row meets
  Span clear_;  // and what all of them do

  // The step that is held.
  bool holding_ = false;
  bool adjacent_ = false;
  Span piece_;
  TermPair terms_{};
};

}  // namespace foveal::gpu::backward::sm90
