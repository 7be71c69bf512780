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
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

template <class T, int HeadDim, bool General>
struct TwoPassStorage {
  using Element = T;
  using Pair = TilePair<T, HeadDim>;
  static constexpr int kHeadDim = HeadDim;
  static constexpr bool kGeneral = General;
  static constexpr bool kWide = HeadDim > kMostPairedHead;
  static constexpr int kThreads = (kWide ? 3 : 2) * tile::kWarpgroupThreads;
  static constexpr int kSlots = HeadDim <= 64 ? 6 : 3;

  Pair slots[kSlots];
  Note notes[kSlots];
  tile::Ring<kSlots> ring;
  arch::Barrier landed;
  // These come with the own rows.
  OwnTile own;
  Source place;
  int sequence;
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
      walk();
    }
    if (holding_) return send(Note::kLast);
    // An item without steps gets an empty one. It is hidden, since the own rows may hold NaN.
    hold({}, true, Meeting::kWhole);
    send(Note::kLast | Note::kEdge);
  }

 private:
  using Cursor = StepCursor<Shared, OwnsKeys>;

  [[nodiscard]] FOVEAL_DEVICE int query_head() const {
    return OwnsKeys ? source_.head : shared_.place.head;
  }

  // The part of a tile of keys that is not padding, or of queries that is busy.
  template <bool OfKeys>
  [[nodiscard]] FOVEAL_DEVICE Span real_part(int head, int tile_idx) const {
    const AttentionProblem& problem = params_.problem;
    if (!OfKeys && params_.meetings.present()) {
      return params_.busy.of(source_.batch * problem.heads + head, tile_idx);
    }
    if (!OfKeys || !params_.pads_tiles) return span_of_tile(tile_idx);
    const TokenRange keys =
        problem.blocks.keys_of(tile_idx / params_.block_tiles, problem.kv_tokens);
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
    rows.counted = real_part<OwnsKeys>(target.head, own_tile_).within(rows.counted);
    reach_ = own.band.reach(rows.counted).within(other.counted);
    clear_ = own.band.common_reach(rows.counted);

    Note& note = shared_.notes[Cursor::kOwnSlot];
    arch::Barrier& full = shared_.ring.full[Cursor::kOwnSlot];
    if (arch::elect_one()) {
      arch::arrive_expecting(full, sizeof(typename Shared::Pair));
      load_rows<kTileTokens>(shared_.slots[Cursor::kOwnSlot], 0,
                             OwnsKeys ? params_.key_tiles : params_.query_tiles, target,
                             rows.counted, full);
      shared_.own = {rows, own.band, 0, own.offset};
      shared_.place = target;
      shared_.sequence = place.sequence;
    }
    if constexpr (!OwnsKeys) {
      note.set_terms(load_terms(params_.terms, target, piece_of(rows.counted), rows.counted));
    }
    post(note, {}, full);
    return target.head;
  }

  // Each lane looks at one of the next 32 tiles. Short ones are packed, in pieces.
  FOVEAL_DEVICE void walk() {
    if (reach_.size() == 0) return;
    const TileMeetings& meetings = params_.meetings;
    MeetingRun run;
    if (meetings.present()) {
      const int unit = meetings.unit(source_.batch, query_head());
      run = OwnsKeys ? meetings.of_keys(unit, own_tile_) : meetings.of_queries(unit, own_tile_);
    }
    const int end = run.is_list() ? run.count : ceil_div(reach_.end, kTileTokens);
    Span packed;
    int pieces = 0;
    for (int first = run.is_list() ? 0 : reach_.begin / kTileTokens; first < end;
         first += tile::kWarpThreads) {
      const int index = first + tile::lane_index();
      Meeting meeting;
      if (index < end) meeting = meetings.present() ? *run.at(index) : Meeting{Meeting::kWhole};
      Span own;
      if (meeting.bits != Meeting::kHidden) {
        own =
            real_part<!OwnsKeys>(query_head(), run.is_list() ? meeting.tile : index).within(reach_);
      }
      for (std::uint32_t lanes = arch::ballot(own.size() > 0); lanes != 0; lanes &= lanes - 1) {
        const int lane = arch::lowest_bit(lanes);
        Span rest{arch::shuffle(own.begin, lane), arch::shuffle(own.end, lane)};
        const int bits = Shared::kGeneral ? arch::shuffle(meeting.bits, lane) : Meeting::kWhole;
        if (bits >= 0 || rest.size() > kTileTokens - kPieceTokens) {
          hold(rest, true, bits);
          continue;
        }
        for (; rest.size() > 0; rest.begin += kPieceTokens) {
          if (tile::lane_index() / kPieceLanes == pieces) {
            packed = {rest.begin, std::min(rest.end, rest.begin + kPieceTokens)};
          }
          if (++pieces < kTilePieces) continue;
          hold(packed, false, Meeting::kWhole);
          packed = {};
          pieces = 0;
        }
      }
    }
    if (pieces > 0) hold(packed, false, Meeting::kWhole);
  }

  // A step waits for the next, so that the last can say so. Its terms travel meanwhile.
  FOVEAL_DEVICE void hold(Span span, bool adjacent, int bits) {
    if (holding_) send(0);
    holding_ = true;
    adjacent_ = adjacent;
    bits_ = bits;
    piece_ = adjacent ? piece_of(span) : span;
    if constexpr (OwnsKeys) terms_ = load_terms(params_.terms, source_, piece_, piece_);
  }

  // Which of this lane's two columns hold a token that may be NaN.
  [[nodiscard]] FOVEAL_DEVICE unsigned dirty_rows() const {
    if (!Shared::kGeneral || bits_ < 0) return 0;
    const int position = position_in(piece_);
    const unsigned loaded = bits_between(piece_.begin - position, 2);
    if constexpr (OwnsKeys) return idle_rows(terms_) & loaded;
    const std::uint64_t unseen = ~params_.meetings.bits[bits_].seen_keys;
    const auto bit = [&](int i) { return unseen >> ((position + i) & (kTileTokens - 1)) & 1; };
    return static_cast<unsigned>(bit(0) | bit(1) << 1) & loaded;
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
    const unsigned dirty = dirty_rows();
    shared_.ring.wait_empty(at);
    scrubber_.load(
        full, shared_.landed, sizeof(slot), Shared::kGeneral && arch::any_lane(dirty != 0),
        [&](arch::Barrier& landed) {
          if (!adjacent_) return;
          load_rows<kTileTokens>(slot, 0, OwnsKeys ? params_.query_tiles : params_.key_tiles,
                                 source_, last, landed);
        },
        [&] {
          Scrubber::zero(slot.scored, dirty);
          if constexpr (OwnsKeys) Scrubber::zero(slot.valued, dirty);
        });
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
    if (tile::lane_index() == 0) {
      note.flags = flags | (edge ? Note::kEdge : 0) | (bits_ >= 0 ? Note::kMasked : 0);
      note.shares[0].limit = kMaxTokens;
      if constexpr (Shared::kGeneral) {
        note.shares[0].meeting.bits = bits_;
        note.options = HeadOptions::of(params_.problem, shared_.sequence, query_head());
      }
    }
    post(note, piece_, full);
  }

  const TwoPassParams& params_;
  Shared& shared_;
  Cursor cursor_;
  Scrubber scrubber_;
  Source source_{};
  int own_tile_ = 0;
  Span reach_;  // of the other side: what some own row meets
  Span clear_;  // and what all of them do

  // The step that is held.
  bool holding_ = false;
  bool adjacent_ = false;
  int bits_ = Meeting::kWhole;
  Span piece_;
  TermPair terms_{};
};

}  // namespace foveal::gpu::backward::sm90
