// The planner warp: draws work items, publishes them, and loads their queries.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/scheduler.cuh"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
FOVEAL_DEVICE void load_queries(const Params& params, Shared& shared, const Work& work,
                                tile::RingCursor<1> at) {
  using QTile = typename Shared::QTile;
  const auto for_each_box = [&](const auto& action) {
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < Shared::kWarpgroups; ++warpgroup) {
      const int token = work.first_token + warpgroup * params.plan.warpgroup_tokens;
#pragma unroll
      for (int panel = 0; panel < QTile::kPanels; ++panel) {
        action(shared.q[warpgroup].panel_row(panel, 0),
               arch::BoxOrigin{
                   {panel * QTile::kPanelColumns, work.first_head, token, work.q_batch, 0}});
      }
    }
  };

  // Without registers for Q, its buffer is free only just before the next item needs it.
  if (!Shared::kQInRegisters && arch::elect_one()) {
    for_each_box([&](void*, const arch::BoxOrigin& origin) {
      arch::prefetch_box_to_l2(params.q_map, origin);
    });
  }
  shared.q_ring.wait_empty(at);
  if (arch::elect_one()) {
    arch::Barrier& landed = shared.q_ring.full[at.slot];
    const int rows = params.plan.block_tokens * params.plan.packed_heads;
    arch::arrive_expecting(landed, rows * QTile::kPanels * tile::kPanelBytes);
    for_each_box([&](void* destination, const arch::BoxOrigin& origin) {
      arch::load_box(destination, params.q_map, origin, landed);
    });
  }
}

template <class Shared>
FOVEAL_DEVICE void run_planner(const Params& params, Shared& shared) {
  Scheduler<Shared::kTileKeys, Shared::kFp8> scheduler(params);
  tile::RingCursor<Shared::kWorkSlots> work_cursor;
  tile::RingCursor<1> q_cursor;
  auto ticket = static_cast<std::uint32_t>(arch::block_index());
  while (true) {
    const auto work_at = work_cursor.take();
    Work& work = shared.work[work_at.slot];
    shared.work_ring.wait_empty(work_at);
    const bool exists =
        Shared::kUnions ? scheduler.describe_union(ticket, work) : scheduler.describe(ticket, work);
    arch::sync_warp();
    if (tile::lane_index() == 0) arch::arrive(shared.work_ring.full[work_at.slot]);

    const auto q_at = q_cursor.take();
    if (!exists) {
      shared.q_ring.pass_empty(q_at);
      return;
    }
    load_queries(params, shared, work, q_at);
    // A ticket drawn early would be denied to a block that falls idle sooner.
    arch::wait(shared.work_wanted, q_at.lap_parity);
    ticket = draw_ticket(params, ticket);
  }
}

}  // namespace foveal::gpu::dense
