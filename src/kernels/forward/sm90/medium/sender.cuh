// The sender warp: stores each tile of output that a consumer has staged, and frees its slot.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/storage.cuh"

namespace foveal::gpu::medium {

inline constexpr int kSenders = 2;  // each waits for its store to be read

template <class Shared>
FOVEAL_DEVICE void run_sender(const Params& params, Shared& shared, int sender) {
  using Tile = typename Shared::RowTile;
  dense::for_each_work(shared, [&](const Work& work) {
    const auto& seats = shared.seats[&work - shared.work];
#pragma unroll 1
    for (int row_tile = 0; row_tile < seats.row_tiles; ++row_tile) {
      const auto at = seats.queries_of(row_tile);
      if (at.slot % kSenders != sender) continue;
      arch::BoxOrigin origin = row_tile_origin(params, work, row_tile, work.out_batch);
      arch::wait(shared.staged[at.slot], at.lap_parity);
      if (params.staged_output && arch::elect_one()) {
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          origin.at[0] = panel * Tile::kPanelColumns;
          arch::store_box(params.out_map, origin, shared.rows[at.slot].panel_row(panel, 0));
        }
        arch::commit_stores();
        arch::wait_for_store_sources();
      }
      shared.row_ring.release(at);
    }
  });
}

}  // namespace foveal::gpu::medium
