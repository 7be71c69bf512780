// The planner warp: draws work items, seats them, and loads their queries.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/forward/sm90/dense/scheduler.cuh"
#include "kernels/forward/sm90/medium/cluster_merge.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

template <class Shared>
class Planner {
 public:
  FOVEAL_DEVICE Planner(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    dense::Scheduler<kTileKeys, false> scheduler(params_);
    const bool clustered = params_.plan.splits > 1;
    auto ticket =
        static_cast<std::uint32_t>(clustered ? cluster_ticket(params_) : arch::block_index());
    for (int drawn = 0;; ++drawn) {
      const bool exists = scheduler.describe(ticket, shared_.ticket_work);
      drawn == 0 ? arch::sync_block() : arch::sync_warp();
      if (!exists) break;
#pragma unroll 1
      for (int item = 0; item < params_.ticket_items; ++item) publish(item);
      if (clustered) break;
      // A ticket drawn early would be denied to a block that falls idle sooner.
      if (params_.tickets_drawn != nullptr) arch::wait(shared_.work_wanted, drawn & 1);
      ticket = dense::draw_ticket(params_, ticket);
    }
    shared_.work_ring.wait_empty(work_cursor_);
    if (arch::elect_one()) {
      shared_.work[work_cursor_.slot].tokens = -1;
      arch::arrive(shared_.work_ring.full[work_cursor_.slot]);
    }
  }

 private:
  static constexpr int kWarpgroups = Shared::kWarpgroups;

  FOVEAL_DEVICE void publish(int item) {
    const auto at = work_cursor_.take();
    Work& work = shared_.work[at.slot];
    const int row_tiles = arch::count_bits(arch::ballot(
        tile::lane_index() * params_.plan.warpgroup_tokens < shared_.ticket_work.tokens));
    shared_.work_ring.wait_empty(at);
    if (arch::elect_one()) {
      work = shared_.ticket_work;
      work.first_head = work.first_head * params_.ticket_items + item * params_.plan.packed_heads;
      work.out_batch = work.q_batch;
      work.kv_head = work.first_head / params_.group_heads;
      shared_.seats[at.slot] = {row_tiles, first_warpgroup_, queries_};
      arch::arrive(shared_.work_ring.full[at.slot]);
    }
    // Under a causal mask an item's last rows cost the most, so they must move on too.
    first_warpgroup_ += row_tiles == kWarpgroups ? kWarpgroups / 2 : row_tiles;
    if (first_warpgroup_ >= kWarpgroups) first_warpgroup_ -= kWarpgroups;
#pragma unroll 1
    for (int row_tile = 0; row_tile < row_tiles; ++row_tile) load_queries(work, row_tile);
    arch::sync_warp();
  }

  FOVEAL_DEVICE void load_queries(const Work& work, int row_tile) {
    using Tile = typename Shared::RowTile;
    const auto at = queries_.take();
    shared_.row_ring.wait_empty(at);
    if (!arch::elect_one()) return;
    arch::Barrier& landed = shared_.row_ring.full[at.slot];
    const int rows = params_.plan.warpgroup_tokens * params_.plan.packed_heads;
    arch::arrive_expecting(landed, rows * Tile::kPanels * tile::kPanelBytes);
    load_tile(shared_.rows[at.slot], params_.q_map,
              row_tile_origin(params_, work, row_tile, work.q_batch), landed);
  }

  const Params& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kWorkSlots> work_cursor_;
  tile::RingCursor<Shared::kQuerySlots> queries_;
  int first_warpgroup_ = 0;
};

}  // namespace foveal::gpu::medium
