// How the loaders of a paged cache fill a slot of the ring.
#pragma once

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// A box for each panel, into the tile's rows from `row`. One thread calls it.
template <class Tile>
FOVEAL_DEVICE void load_panels(Tile& target, int row, const arch::TensorMap& map,
                               arch::BoxOrigin origin, arch::Barrier& landed,
                               int panels = Tile::kPanels) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    if (panel >= panels) break;
    origin.at[0] = panel * Tile::kPanelColumns;
    arch::load_box(target.panel_row(panel, row), map, origin, landed);
  }
}

template <class Shared>
class SlotFiller {
 public:
  // One thread calls `annotate()`, and then the warp `load(tile, barrier)`. Rows from `real_rows`
  // on become zeros: values that no row sees may hold NaN, which a weight of zero does not cancel.
  template <class Annotate, class Load>
  FOVEAL_DEVICE void fill(Shared& shared, tile::RingCursor<Shared::kSlots> at, int real_rows,
                          const Annotate& annotate, const Load& load, int panels = Tile::kPanels) {
    Tile& target = shared.slots[at.slot].k;
    arch::Barrier& full = shared.kv_ring.full[at.slot];
    const bool has_tail = real_rows < Shared::kTileKeys;
    arch::Barrier& landed = has_tail ? shared.holed_tile_landed : full;

    shared.kv_ring.wait_empty(at);
    if (arch::elect_one()) {
      annotate();
      arch::arrive_expecting(landed, sizeof(Tile) / Tile::kPanels * panels);
    }
    load(target, landed);
    if (has_tail) [[unlikely]] {
      arch::wait(landed, tails_.take().lap_parity);
      clear_from(target, real_rows);
      if (tile::lane_index() == 0) arch::arrive(full);
    }
  }

 private:
  using Tile = typename Shared::KTile;

  FOVEAL_DEVICE static void clear_from(Tile& values, int first_row) {
    constexpr int kRowsAtOnce = tile::kWarpThreads / tile::kPanelChunks;
    const int lane = tile::lane_index();
#pragma unroll 1
    for (int row = first_row + lane / tile::kPanelChunks; row < Shared::kTileKeys;
         row += kRowsAtOnce) {
#pragma unroll
      for (int panel = 0; panel < Shared::VTile::kPanels; ++panel) {
        arch::store_shared(values.panel_row(panel, row) + lane % tile::kPanelChunks,
                           arch::Bytes16{});
      }
    }
    arch::fence_async_proxy();
    arch::sync_warp();
  }

  tile::RingCursor<1> tails_;
};

}  // namespace foveal::gpu::dense
