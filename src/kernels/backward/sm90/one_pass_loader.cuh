// The one-pass kernel's loader: it draws work items, and loads their keys and steps.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/arithmetic.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

template <class Shared>
class OnePassLoader {
 public:
  FOVEAL_DEVICE OnePassLoader(const OnePassParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    for (int ticket = arch::block_index(); ticket < params_.items; ticket = draw()) load(ticket);
    shared_.own_ring.wait_empty(own_cursor_);
    add_errand({nullptr, true});
    if (arch::elect_one()) {
      shared_.item.place.head = -1;
      arch::arrive(shared_.own_ring.full[0]);
    }
  }

 private:
  static constexpr int kWarpgroups = Shared::kWarpgroups;

  [[nodiscard]] FOVEAL_DEVICE int draw() const {
    std::uint32_t drawn = 0;
    if (tile::lane_index() == 0) drawn = arch::atomic_add(params_.tickets_drawn, 1);
    return params_.blocks + tile::uniform(static_cast<int>(drawn));
  }

  FOVEAL_DEVICE void add_errand(Errand errand) {
    if (arch::elect_one()) shared_.errands[errands_ % Shared::kErrands] = errand;
    ++errands_;
  }

  FOVEAL_DEVICE void load(int ticket) {
    const Divisor& slots = params_.key_slots.entry_slots();
    const int tile_ticket = ticket / params_.parts;
    const int in_tail = tile_ticket - params_.first_tail_unit * slots.value();
    const int unit =
        in_tail < 0 ? tile_ticket / slots : params_.first_tail_unit + in_tail % params_.tail_units;
    const TilePlace place = params_.key_slots.locate(
        unit / params_.kv_heads, in_tail < 0 ? tile_ticket % slots : in_tail / params_.tail_units);
    const Sides sides = Sides::of(params_.problem, place.sequence);
    const Side& keys = sides.keys;
    const int kv_head = unit % params_.kv_heads;
    const int part = ticket % params_.parts;

    KeyItem item{
        .rows = {},
        .band = keys.band,
        .place = {part * params_.key_slots.entries() + keys.batch, keys.first_token, kv_head}};
#pragma unroll
    for (int i = 0; i < kWarpgroups; ++i) {
      OwnRows& rows = item.rows[i];
      rows.owned = span_of_tile(place.tile_idx * kWarpgroups + i).within({0, keys.tokens});
      rows.counted = keys.counted.within(rows.owned);
      // A key that does not count has weights of any size, which must not reach d_q.
      clear_[i] =
          rows.counted.size() == kTileTokens ? keys.band.common_reach(rows.counted) : Span{};
    }
    const Span owned{item.rows[0].owned.begin, item.rows[kWarpgroups - 1].owned.end};
    if (owned.size() == 0) return;
    load_keys(item, {keys.batch, keys.first_token, kv_head});

    const Span counted = sides.queries.counted;
    const Span reach = keys.band.reach(keys.counted.within(owned)).within(counted);
    const int first_tile = (reach.begin - counted.begin) / kTileTokens;
    const int tiles =
        reach.size() > 0 ? ceil_div(reach.end - counted.begin, kTileTokens) - first_tile : 0;
    const int part_tiles = (tiles + params_.parts.value() - 1) / params_.parts;
    const Span run = Span{part * part_tiles, (part + 1) * part_tiles}.within({0, tiles});
    stream(sides.queries, params_.query_slots.first_slot(place.sequence), kv_head,
           {first_tile + run.begin, first_tile + run.end});
  }

  FOVEAL_DEVICE void load_keys(const KeyItem& item, const Source& source) {
    // The last item's keys stay until its last product, so these wait in L2.
    if (arch::elect_one()) {
#pragma unroll
      for (int i = 0; i < kWarpgroups; ++i) {
        prefetch_tile<typename Shared::Pair>(params_.key_tiles, source, item.rows[i].counted);
      }
    }
    shared_.own_ring.wait_empty(own_cursor_.take());
    add_errand({});  // an item's first turn has no step before it
    if (!arch::elect_one()) return;
    arch::Barrier& full = shared_.own_ring.full[0];
    shared_.item = item;
    arch::arrive_expecting(full, sizeof(shared_.own));
#pragma unroll
    for (int i = 0; i < kWarpgroups; ++i) {
      load_rows<kTileTokens>(shared_.own[i], 0, params_.key_tiles, source, item.rows[i].counted,
                             full);
    }
  }

  FOVEAL_DEVICE void stream(const Side& queries, int first_slot, int kv_head, Span tiles) {
    const int heads = params_.group_heads;
    // An item without steps gets an empty one.
    if (tiles.size() == 0) send({queries.batch, 0, 0}, {}, nullptr, true);
    // Causal items have their last tile in common. A group's steps take so long that neighbours
    // meet in L2 only if they start there; without groups that measured 3% slower.
    for (int done = 0; done < tiles.size(); ++done) {
      const int tile_idx = heads > 1 ? tiles.end - 1 - done : tiles.begin + done;
      const int begin = queries.counted.begin + tile_idx * kTileTokens;
      const Span span = Span{begin, begin + kTileTokens}.within(queries.counted);
      for (int i = 0; i < heads; ++i) {
        const int head = kv_head * heads + i;
        send({queries.batch, queries.first_token, head}, span,
             params_.sums.tile(head, first_slot + tile_idx),
             done + 1 == tiles.size() && i + 1 == heads);
      }
    }
  }

  FOVEAL_DEVICE void send(const Source& source, Span span, float* sums, bool last) {
    const Span piece = piece_of(span);
    const TermPair terms = load_terms(params_.terms, source, piece);
    int flags = last ? Note::kLast : 0;
#pragma unroll
    for (int i = 0; i < kWarpgroups; ++i) {
      if (span.begin < clear_[i].begin || span.end > clear_[i].end) flags |= Note::kEdge << i;
    }
    const auto at = cursor_.take();
    Note& note = shared_.notes[at.slot];
    arch::Barrier& full = shared_.ring.full[at.slot];
    shared_.ring.wait_empty(at);
    if (arch::elect_one()) {
      arch::arrive_expecting(full, sizeof(typename Shared::Pair));
      load_rows<kTileTokens>(shared_.slots[at.slot], 0, params_.query_tiles, source, span, full);
    }
    add_errand({sums, false});
    note.set_terms(terms);
    post(note, piece, flags, full);
  }

  const OnePassParams& params_;
  Shared& shared_;
  tile::RingCursor<1> own_cursor_;
  tile::RingCursor<Shared::kSlots> cursor_;
  unsigned errands_ = 0;
  Span clear_[kWarpgroups];  // the queries that meet all of a warpgroup's rows
};

}  // namespace foveal::gpu::backward::sm90
