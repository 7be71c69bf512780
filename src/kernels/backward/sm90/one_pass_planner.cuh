// The one-pass kernel's planner: it draws tickets, and works out their items ahead of the loader.
#pragma once

#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_pattern.h"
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
class OnePassPlanner {
 public:
  FOVEAL_DEVICE OnePassPlanner(const OnePassParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  // One warp runs so few instructions a microsecond that each lane must take a ticket.
  FOVEAL_DEVICE void run() {
    const int lane = tile::lane_index();
    for (int round = 0;; round += tile::kWarpThreads) {
      const int ticket = round < params_.dealt_rounds ? deal(round + lane) : draw();
      const bool exists = ticket < params_.tickets;
      const Task own = exists ? task_for(ticket) : Task{};
      if (Walk::has_mask(params_)) arch::wait_for_previous_kernel();
      if (!arch::any_lane(exists)) break;
      for (std::uint32_t rest = arch::ballot(own.items > 0); rest != 0; rest &= rest - 1) {
        const int holder = arch::lowest_bit(rest);
        // A chain ends on the first keys, which under a causal mask every query meets anyway.
        for (int left = arch::shuffle(own.items, holder); left > 0; --left) {
          KeyItem& item = open_item();
          if (lane == holder) describe(item, own, left - 1);
          arch::sync_warp();
          publish(item, survey(item));
        }
      }
    }
    publish(open_item(), -1);
  }

 private:
  using Link = KeyItem::Link;
  using Walk = ItemWalk<Shared::kGeneral>;

  struct Task {
    int items;
    bool chained;
    TilePlace place;
    int kv_head;
    int part;
    int first_slot;
    Sides sides;
  };

  // Back and forth, so that a block with a long item gets a short one next.
  [[nodiscard]] FOVEAL_DEVICE int deal(int round) const {
    if (round >= params_.dealt_rounds) return params_.tickets;
    const int block = arch::block_index();
    return round * params_.blocks + (round % 2 == 0 ? block : params_.blocks - 1 - block);
  }

  // For lane 0. An item that is drawn early cannot go to a block that turns out to be free.
  FOVEAL_DEVICE int draw() {
    const int dealt = params_.dealt_rounds * params_.blocks;
    if (dealt >= params_.tickets) return params_.tickets;
    auto after_next = cursor_;
    after_next.take();
    shared_.plans.wait_empty(after_next);
    arch::wait_for_previous_kernel();  // which zeroes the counter
    if (tile::lane_index() != 0) return params_.tickets;
    return dealt + static_cast<int>(arch::atomic_add(params_.tickets_drawn, 1));
  }

  FOVEAL_DEVICE KeyItem& open_item() {
    shared_.plans.wait_empty(cursor_);
    return shared_.items[items_.take().slot];
  }

  FOVEAL_DEVICE void publish(KeyItem& item, int steps) {
    arch::sync_warp();
    const int slot = cursor_.take().slot;
    if (tile::lane_index() != 0) return;
    item.steps = steps;
    arch::arrive(shared_.plans.full[slot]);
  }

  [[nodiscard]] FOVEAL_DEVICE Task task_for(int ticket) const {
    const ItemOrder& order = params_.order;
    const bool first_round = ticket < order.second_round;
    if (!first_round) ticket -= order.second_round;
    int unit = ticket / params_.parts;
    int slot = 0;
    if (const int later = unit - order.lead_units; later >= 0) {
      const int in_tail = later - order.first_tail_unit * order.slots.value();
      unit = in_tail < 0 ? later / order.slots : order.first_tail_unit + in_tail % order.tail_units;
      slot = (in_tail < 0 ? later % order.slots : in_tail / order.tail_units) +
             (order.lead_units > 0 ? 1 : 0);
    }
    const TilePlace place = params_.key_slots.locate(unit / params_.kv_heads, slot);
    const Sides sides = Sides::of(params_.problem, place.sequence);
    const int items = ceil_div(sides.keys.tokens, kItemKeys);
    const bool chained = params_.chains.take(sides.queries.tokens, sides.keys.tokens);
    const Span keys{place.tile_idx * kItemKeys, (place.tile_idx + 1) * kItemKeys};
    const int reach = sides.keys.band.reach(keys).within(sides.queries.counted).size();
    if (place.tile_idx >= (chained && items > 0 ? 1 : items) ||
        (reach >= order.long_queries) != first_round) {
      return {};
    }
    return {chained ? items : 1,
            chained,
            place,
            unit % params_.kv_heads,
            ticket % params_.parts,
            params_.query_slots.first_slot(place.sequence),
            sides};
  }

  // As if there were no mask.
  FOVEAL_DEVICE void describe(KeyItem& item, const Task& task, int link_idx) const {
    const Side& keys = task.sides.keys;
    const Side& queries = task.sides.queries;
    const int first_tile = (task.place.tile_idx + link_idx) * kItemTiles;
    const Link link = !task.chained ? Link::kNone : link_idx > 0 ? Link::kInner : Link::kLast;
    item.place = {task.part * params_.key_slots.entries() + keys.batch, keys.first_token,
                  task.kv_head};
    item.link = link;
    item.queries = queries.counted;
    item.sequence = task.place.sequence;
    item.key_batch = keys.batch;
    item.query_batch = queries.batch;
    item.first_query = queries.first_token;
    item.first_slot = task.first_slot;
    item.first_tile = first_tile;
    item.part = task.part;
#pragma unroll
    for (int i = 0; i < kItemTiles; ++i) {
      const Span owned = span_of_tile(first_tile + i).within({0, keys.tokens});
      const Span counted = keys.counted.within(owned);
      const std::uint64_t seen = counted.size() > 0 ? ~0ULL << (kTileTokens - counted.size()) : 0;
      item.tiles[i] = {{owned, counted}, keys.band, seen, keys.offset};
      item.clear[i] = keys.band.common_reach(counted);
    }
    const Span own =
        keys.counted.within({first_tile * kTileTokens, first_tile * kTileTokens + kItemKeys});
    const Span reach =
        link == Link::kLast ? queries.counted : keys.band.reach(own).within(queries.counted);
    item.reach = reach.size() > 0
                     ? Span{reach.begin / kTileTokens, ceil_div(reach.end, kTileTokens)}
                     : Span{};
  }

  // Returns the item's steps. Its keys start their way into L2, since the loader may have no room.
  FOVEAL_DEVICE int survey(KeyItem& item) const {
    const int stops =
        Walk::has_mask(params_) ? apply_mask(item) : Walk(params_, item, 0).indices().size();
    if (stops > 0 && arch::elect_one()) {
#pragma unroll
      for (int i = 0; i < kItemTiles; ++i) {
        const Span span = item.tiles[i].rows.counted;
        if (span.size() == 0) continue;
        prefetch_tile<typename Shared::Pair>(
            params_.key_tiles, {item.key_batch, item.place.first_token, item.place.head}, span);
      }
    }
    constexpr int kLineTerms = 16;
    const int query = item.reach.begin * kTileTokens + tile::lane_index() * kLineTerms;
    if (query < item.queries.end) {
      arch::prefetch_global(
          params_.terms.of_head(item.query_batch, item.place.head * params_.group_heads) +
          (item.first_query + query));
    }
    return stops * params_.walk_heads.value();
  }

  // The keys of a tile that a whole meeting shows, if they count.
  [[nodiscard]] FOVEAL_DEVICE std::uint64_t shown_whole(const KeyItem& item, int key_tile,
                                                        int query_tile) const {
    Span shown = item.tiles[0].band.reversed().reach(span_of_tile(query_tile).within(item.queries));
    const BlockPattern& blocks = params_.problem.blocks;
    if (blocks.key_sizes.present() && blocks.block_keys % kTileTokens == 0) {
      const TokenRange real =
          blocks.keys_of(key_tile * kTileTokens / blocks.block_keys, params_.problem.kv_tokens);
      shown = shown.within({real.first, real.first + real.count});
    }
    return bits_in_tile(shown, key_tile * kTileTokens);
  }

  // Finds the keys that are seen, and makes the tiles whole, as a mask's bits and biases are.
  // Returns the stops of all walks. Even and odd lanes stand for the two tiles.
  FOVEAL_DEVICE int apply_mask(KeyItem& item) const {
    const int lane = tile::lane_index();
    const int half = lane % kItemTiles;
    const int key_tile = item.first_tile + half;
    int stops = 0;
    std::uint64_t seen = 0;
    for (int walk_idx = 0; walk_idx < Walk::count(params_); ++walk_idx) {
      const Walk walk(params_, item, walk_idx);
      const Span indices = walk.indices();
      for (int first = indices.begin; first < indices.end; first += tile::kWarpThreads / 2) {
        const int index = first + lane / 2;
        const int bits = index < indices.end ? walk.meeting_at(index, half).bits : Meeting::kHidden;
        const std::uint32_t met = arch::ballot(bits != Meeting::kHidden);
        stops += arch::count_bits((met | met >> 1) & 0x55555555U);
        if (bits >= 0) seen |= params_.meetings.bits[bits].seen_keys;
        if (bits == Meeting::kWhole) seen |= shown_whole(item, key_tile, walk.tile_at(index));
      }
      if (item.link == Link::kLast) stops = (walk_idx + 1) * indices.size();
    }
#pragma unroll
    for (int distance = 2; distance < tile::kWarpThreads; distance *= 2) {
      seen |= arch::shuffle_xor(seen, distance);
    }
    if (lane < kItemTiles) {
      OwnTile& own = item.tiles[half];
      own.seen = seen & bits_in_tile(own.rows.counted, key_tile * kTileTokens);
      const int begin = own.rows.owned.begin;
      own.rows.counted = own.seen != 0 ? span_of_tile(key_tile) : Span{begin, begin};
    }
    arch::sync_warp();
    return stops;
  }

  const OnePassParams& params_;
  Shared& shared_;
  tile::RingCursor<2> cursor_;
  tile::RingCursor<Shared::kItems> items_;
};

}  // namespace foveal::gpu::backward::sm90
