// The one-pass kernel's loader: it loads each item's keys and steps, and writes their notes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/arithmetic.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/item_walk.cuh"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

template <class Shared>
class OnePassLoader {
 public:
  FOVEAL_DEVICE OnePassLoader(const OnePassParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    if (arch::elect_one()) {
      for (const PairMaps* maps : {&params_.key_tiles, &params_.query_tiles}) {
        arch::prefetch_tensor_map(maps->scored);
        arch::prefetch_tensor_map(maps->valued);
      }
    }
    tile::RingCursor<Shared::kItems> items;
    for (;; plans_.take()) {
      shared_.plans.wait_full(plans_);
      const KeyItem& item = shared_.items[items.take().slot];
      const int steps = item.steps;
      if (steps > 0) {
        stream(item);
        continue;
      }
      await_previous_kernel();
      shared_.own_ring.pass_empty(own_cursor_.take());
      if (steps < 0) return;
      shared_.plans.release(plans_);
    }
  }

 private:
  using Pair = typename Shared::Pair;
  using Link = KeyItem::Link;
  using Walk = ItemWalk<Shared::kGeneral>;

  // The planner turns to the next item when so many steps are left to load.
  static constexpr int kNoticeSteps = 3;

  // What one lane works out about a step, while the others do so for theirs.
  struct Step {
    int tile_idx;
    int head;
    int flags;
    std::uint32_t chain_bit;  // of its tile of a chain's sums
    Note::Share shares[kItemTiles];
    Errand errand;
    HeadOptions options;
  };

  // The inputs need not wait for it, but the terms and every result must.
  FOVEAL_DEVICE static void await_previous_kernel() {
    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();  // not before, since the search for alarms then reads the terms
  }

  FOVEAL_DEVICE void stream(const KeyItem& item) {
    // With one slot for keys, a later item's first step has room before they do.
    const bool keys_first = Shared::kOwnSlots > 1 || errands_ == 0;
    if (keys_first) load_keys(item);
    const int steps = item.steps;
    const int notice = std::max(steps - kNoticeSteps, 1);
    const Divisor& heads = params_.walk_heads;
    int done = 0;
    for (int walk_idx = 0; walk_idx < Walk::count(params_); ++walk_idx) {
      const Walk walk(params_, item, walk_idx);
      const Span indices = walk.indices();
      for (int first = 0; first < indices.size() * heads.value(); first += tile::kWarpThreads) {
        const int count = (first + tile::lane_index()) / heads;
        // Causal items have their last tile in common. A group's steps take so long that neighbours
        // meet in L2 only if they start there; without groups that measured 3% slower.
        const int index = heads.value() > 1 ? indices.end - 1 - count : indices.begin + count;
        const bool stops = count < indices.size() && walk.stops_at(index, item);
        Step own{};
        if (stops)
          own = step_at(item, walk, index, walk_idx + (first + tile::lane_index()) % heads);
        await_previous_kernel();
        for (std::uint32_t rest = arch::ballot(stops); rest != 0; rest &= rest - 1) {
          ++done;
          send(item, own, arch::lowest_bit(rest), done == steps);
          if (done == 1 && !keys_first) load_keys(item);
          if (done == notice) shared_.plans.release(plans_);
        }
      }
    }
    if (item.link == Link::kLast) kept_ = 0;
  }

  // `member` counts the group's heads.
  [[nodiscard]] FOVEAL_DEVICE Step step_at(const KeyItem& item, const Walk& walk, int index,
                                           int member) const {
    Step step{};
    step.tile_idx = walk.tile_at(index);
    step.head = item.place.head * params_.group_heads + member;
    const Span real = span_of_tile(step.tile_idx).within(item.queries);
#pragma unroll
    for (int i = 0; i < kItemTiles; ++i) {
      const Meeting meeting = walk.meeting_at(index, i);
      step.shares[i] = {meeting.bits == Meeting::kHidden ? 0 : real.end, meeting};
      step.flags |= step_flags(params_.meetings, meeting, item.tiles[i].seen, item.clear[i], real)
                    << i;
    }
    if constexpr (Shared::kGeneral) {
      step.options = HeadOptions::of(params_.problem, item.sequence, step.head);
    }
    if (item.link == Link::kNone) {
      step.errand.sums = params_.sums.tile(step.head, item.first_slot + step.tile_idx);
      return step;
    }
    // A chain of one item keeps nothing, and may have any number of tiles.
    const int slot = step.tile_idx * params_.group_heads + member;
    step.chain_bit = arch::shift_left(1, slot);
    const int first = loaded_span(item, step.tile_idx).end - kTileTokens;
    step.errand = {
        params_.chain_sums.tile(arch::block_index(), step.chain_bit != 0 ? slot : 0),
        params_.gradients.q.strides.offset(item.query_batch, item.first_query + first, step.head),
        {real.begin - first, real.end - first},
        false};
    return step;
  }

  [[nodiscard]] FOVEAL_DEVICE Span loaded_span(const KeyItem& item, int tile_idx) const {
    const Span whole = span_of_tile(tile_idx);
    return Walk::has_mask(params_) ? whole : whole.within(item.queries);
  }

  FOVEAL_DEVICE void load_keys(const KeyItem& item) {
    const auto dirty_rows = [&](int i) {
      const OwnTile& own = item.tiles[i];
      if (!Walk::has_mask(params_) || own.seen == 0) return 0U;
      const int row = 2 * tile::lane_index();
      const int stored = params_.problem.kv_tokens - own.rows.counted.begin - row;
      return static_cast<unsigned>(~own.seen >> row) & 3U & bits_between(0, stored);
    };
    const auto at = own_cursor_.take();
    auto& own = shared_.own[at.slot];
    shared_.own_ring.wait_empty(at);
    scrubber_.load(
        shared_.own_ring.full[at.slot], shared_.landed, sizeof(own),
        Shared::kGeneral && arch::any_lane((dirty_rows(0) | dirty_rows(1)) != 0),
        [&](arch::Barrier& landed) {
#pragma unroll
          for (int i = 0; i < kItemTiles; ++i) {
            const Span span = item.tiles[i].rows.counted;
            load_rows<kTileTokens, key_panel_channels(Shared::kHeadDim)>(
                own[i], 0, params_.key_tiles,
                {item.key_batch, item.place.first_token, item.place.head}, span, landed);
          }
        },
        [&] {
#pragma unroll 1
          for (int i = 0; i < kItemTiles; ++i) Scrubber::zero(own[i].scored, dirty_rows(i));
        });
  }

  // The step is that of lane `holder`.
  FOVEAL_DEVICE void send(const KeyItem& item, const Step& own, int holder, bool last) {
    const Source source{item.query_batch, item.first_query, arch::shuffle(own.head, holder)};
    const int tile_idx = arch::shuffle(own.tile_idx, holder);
    const Span span = loaded_span(item, tile_idx);
    const Span piece = piece_of(span);
    const TermPair terms =
        load_terms(params_.terms, source, piece, span_of_tile(tile_idx).within(item.queries));
    unsigned dirty = 0;
    bool all_idle = false;
    if (Walk::has_mask(params_)) {
      all_idle = !arch::any_lane(idle_rows(terms) != 3);
      dirty = idle_rows(terms) & bits_between(0, params_.problem.q_tokens - position_in(piece));
    }
    const auto at = cursor_.take();
    Pair& slot = shared_.slots[at.slot];
    arch::Barrier& full = shared_.ring.full[at.slot];
    shared_.ring.wait_empty(at);
    scrubber_.load(
        full, shared_.landed, sizeof(slot),
        Shared::kGeneral && !all_idle && arch::any_lane(dirty != 0),
        [&](arch::Barrier& landed) {
          load_rows<kTileTokens>(slot, 0, params_.query_tiles, source, all_idle ? Span{} : span,
                                 landed);
        },
        [&] {
          Scrubber::zero(slot.scored, dirty);
          Scrubber::zero(slot.valued, dirty);
        });

    Note& note = shared_.notes[at.slot];
    if (tile::lane_index() == holder) {
      note.flags = own.flags | (last ? Note::kLast : 0);
      note.shares[0] = own.shares[0];
      note.shares[1] = own.shares[1];
      if constexpr (Shared::kGeneral) note.options = own.options;
      Errand& errand = shared_.errands[errands_ % Shared::kErrands] = own.errand;
      errand.resumes = (kept_ & own.chain_bit) != 0;
    }
    ++errands_;
    kept_ |= arch::shuffle(own.chain_bit, holder);
    note.set_terms(terms);
    post(note, piece, full);
  }

  const OnePassParams& params_;
  Shared& shared_;
  tile::RingCursor<2> plans_;
  tile::RingCursor<Shared::kOwnSlots> own_cursor_;
  tile::RingCursor<Shared::kSlots> cursor_;
  Scrubber scrubber_;
  unsigned errands_ = 0;
  std::uint32_t kept_ = 0;  // a bit for each tile of the chain's sums that holds some
};

}  // namespace foveal::gpu::backward::sm90
