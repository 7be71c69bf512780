// Gives every thread block the same amount of work, from lengths that only the device knows.
//
// Each request's rows are cut into tiles, and all the tiles are laid end to end, each as long as
// its cost in keys. A thread block takes an equal share of that line, so it has whole tiles, and at
// most a portion of one at each end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "core/tile_slots.h"
#include "kernels/indexer/params.h"
#include "kernels/indexer/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

using Cost = std::int64_t;

// What it costs to start and finish a tile.
inline constexpr int kTileCost = kListBlockKeys;

// A request's tiles, unless it has nothing to score. Their costs are an estimate, and rise evenly.
struct RequestTiles {
  Request request;
  int count = 0;
  int first_cost = 0;
  int rise;

  FOVEAL_DEVICE RequestTiles(const ScoreParams& params, int index)
      : request(params.selection.request(index)), rise(params.tile_tokens) {
    const int tokens = request.rows.count;
    if (tokens == 0 || request.key_end(tokens - 1) == 0) return;
    count = (tokens * params.selection.heads.value() - 1) / params.tile_rows + 1;
    first_cost = request.key_end(std::min(rise, tokens) - 1) + kTileCost;
  }

  [[nodiscard]] FOVEAL_DEVICE Cost before(int tile) const {
    return Cost{tile} * first_cost + (Cost{tile} * (tile - 1) >> 1) * rise;
  }

  // The last tile that starts no later than `offset`, or 0.
  [[nodiscard]] FOVEAL_DEVICE int tile_at(Cost offset) const {
    return last_start_by(offset, count, [&](int tile) { return before(tile); });
  }
};

// Every thread calls it, before the block synchronises.
template <int Threads>
FOVEAL_DEVICE void weigh_requests(const ScoreParams& params, Costs<Threads>& costs) {
  const int thread = arch::thread_index();
  const int first = thread * params.thread_requests;
  const int end = std::min(first + params.thread_requests, params.selection.problem.batch.requests);
  Cost own = 0;
#pragma unroll 1
  for (int index = first; index < end; ++index) {
    const RequestTiles tiles(params, index);
    own += tiles.before(tiles.count);
  }
  const Cost through = tile::running_sum(own);
  costs.through_thread[thread] = through;
  if (tile::lane_index() == tile::kWarpThreads - 1) {
    costs.of_warp[thread / tile::kWarpThreads] = through;
  }
}

template <class Shared>
class Planner {
 public:
  FOVEAL_DEVICE Planner(const ScoreParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    // The rest of a tile that another block began goes last. The blocks that share a request's
    // keys then read them in two fronts, which L2 can serve however long the request is.
    Portion rest{};
    Place place = find_share();
    const int requests = params_.selection.problem.batch.requests;
    for (; place.request_idx < requests && place.start < end_; ++place.request_idx) {
      const RequestTiles tiles(params_, place.request_idx);
      for (int tile = tiles.tile_at(begin_ - place.start); tile < tiles.count; ++tile) {
        const Cost start = place.start + tiles.before(tile);
        const Cost finish = place.start + tiles.before(tile + 1);
        if (start >= end_ || finish <= begin_) break;
        const Portion portion = cut(tiles.request, place.request_idx, tile, start, finish);
        if (start < begin_) {
          rest = portion;
        } else {
          post(portion);
        }
      }
      place.start += tiles.before(tiles.count);
    }
    if (rest.rows > 0) post(rest);
    post({});
  }

 private:
  static constexpr int kWarps = Shared::kThreads / tile::kWarpThreads;

  struct Place {
    int request_idx;
    Cost start;
  };

  // Returns a request that starts no later than the share.
  FOVEAL_DEVICE Place find_share() {
    const int lane = tile::lane_index();
    const bool launched = lane * tile::kWarpThreads < score_threads(params_.warpgroups);
    const Cost of_warp = launched ? shared_.costs.of_warp[lane] : 0;
    const Cost through_warp = tile::running_sum(of_warp);
    const Cost total = arch::shuffle(through_warp, kWarps - 1);
    share_ = std::max(static_cast<Cost>(static_cast<float>(total) * params_.share_fraction) + 1,
                      Cost{kListBlockKeys});
    begin_ = share_ * arch::block_index();
    end_ = std::min(begin_ + share_, total);
    if (begin_ >= total) return {0, total};

    const int warp = arch::lowest_bit(arch::ballot(through_warp > begin_));
    const Cost warp_start = arch::shuffle(through_warp - of_warp, warp);
    const Cost* const through = shared_.costs.through_thread + warp * tile::kWarpThreads;
    const int thread = arch::lowest_bit(arch::ballot(warp_start + through[lane] > begin_));
    return {(warp * tile::kWarpThreads + thread) * params_.thread_requests,
            warp_start + (thread > 0 ? through[thread - 1] : 0)};
  }

  // The part of a tile that is in the share.
  [[nodiscard]] FOVEAL_DEVICE Portion cut(const Request& request, int request_idx, int tile,
                                          Cost start, Cost finish) const {
    const Selection& selection = params_.selection;
    const int heads = selection.heads.value();
    const int skipped = tile * params_.tile_rows.value();
    const int rows = std::min(request.rows.count * heads - skipped, params_.tile_rows.value());
    const int first_row = request.rows.first * heads + skipped;
    const int blocks = blocks_before(request.key_end((skipped + rows - 1) / selection.heads));
    const auto block_at = [&](Cost place) {
      return static_cast<int>(std::min<Cost>((place - start) / kListBlockKeys, blocks));
    };

    const bool begins = start >= begin_;
    const int own_lists =
        selection.problem.batch.tokens * heads + arch::block_index() * selection.lists.stride;
    return {.rows = rows,
            .first_row = first_row,
            .begin = begins ? 0 : block_at(begin_),
            .end = finish <= end_ ? blocks : block_at(end_),
            .request_idx = request_idx,
            .request = request,
            .first_list = begins ? first_row : own_lists,
            .later = begins ? LaterLists{own_lists + selection.lists.stride, later_shares(finish)}
                            : LaterLists{-1, 0}};
  }

  // How many shares start after this one and before `finish`.
  [[nodiscard]] FOVEAL_DEVICE int later_shares(Cost finish) const {
    int count = 0;
#pragma unroll 1
    for (Cost next = begin_ + share_; next < finish; next += tile::kWarpThreads * share_) {
      count += arch::count_bits(arch::ballot(next + tile::lane_index() * share_ < finish));
    }
    return count;
  }

  FOVEAL_DEVICE void post(const Portion& portion) {
    const auto at = cursor_.take();
    shared_.portion_ring.wait_empty(at);
    if (tile::lane_index() == 0) {
      shared_.portions[at.slot] = portion;
      arch::arrive(shared_.portion_ring.full[at.slot]);
    }
    arch::sync_warp();
  }

  const ScoreParams& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kPortionSlots> cursor_;
  Cost share_ = 0;
  Cost begin_ = 0;
  Cost end_ = 0;
};

}  // namespace foveal::gpu::indexer
