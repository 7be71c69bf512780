// The loader warp: streams each work item's tiles of K and V into the ring.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/dense/key_tiles.cuh"
#include "kernels/dense/params.h"
#include "kernels/dense/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    tile::RingCursor<Shared::kWorkSlots> work_cursor;
    while (true) {
      const auto at = work_cursor.take();
      shared_.work_ring.wait_full(at);
      const Work& work = shared_.work[at.slot];
      if (!work.exists()) break;
      // Apart, so that the usual path is short and straight: it starts from a cold instruction
      // cache.
      if (params_.mask_summary.seen.words == nullptr) {
        load_item<false>(work);
      } else {
        arch::wait_for_previous_kernel();  // which may be writing the summary
        load_item<true>(work);
      }
      shared_.work_ring.release(at);
    }
    shared_.kv_ring.pass_empty(cursor_.take());  // see Consumer::run
  }

 private:
  static constexpr int kTileKeys = Shared::kTileKeys;
  // Long enough for the planner to draw a ticket and read a sequence's lengths.
  static constexpr int kNoticeTiles = 2;

  template <bool Masked>
  FOVEAL_DEVICE void load_item(const Work& work) {
    KeyTiles<kTileKeys, Masked> tiles(params_, work);
    bool asked_for_next = false;
    bool last = false;
    while (!last) {
      const TileNote note = tiles.next();
      last = (note.flags & TileNote::kLast) != 0;
      if (!asked_for_next &&
          (last || note.first_key - work.key_begin <= kNoticeTiles * kTileKeys)) {
        if (tile::lane_index() == 0) arch::arrive(shared_.work_wanted);
        asked_for_next = true;
      }

      const auto k_at = cursor_.take();
      shared_.kv_ring.wait_empty(k_at);
      if (arch::elect_one()) {
        shared_.notes[k_at.slot] = note;
        load_tile<Masked>(shared_.slots[k_at.slot].k, params_.k_map, work, note.first_key,
                          shared_.kv_ring.full[k_at.slot]);
      }

      const auto v_at = cursor_.take();
      auto& values = shared_.slots[v_at.slot].v;
      arch::Barrier& full = shared_.kv_ring.full[v_at.slot];
      const bool holes = Masked && (note.flags & TileNote::kHoles) != 0;
      shared_.kv_ring.wait_empty(v_at);
      if (arch::elect_one()) {
        load_tile<Masked>(values, params_.v_map, work, note.first_key,
                          holes ? shared_.holed_tile_landed : full);
      }
      if (holes) {
        clear_holes(values, tiles.real_keys(note.first_key + tile::lane_index() % 8));
        if (tile::lane_index() == 0) arch::arrive(full);
      }
    }
  }

  template <bool Masked, class Tile>
  FOVEAL_DEVICE static void load_tile(Tile& destination, const arch::TensorMap& map,
                                      const Work& work, int first_key, arch::Barrier& landed) {
    // A block pattern's tile may pass the tensor's end, which the copy engine sees only from origin
    // 0.
    const int origin_key = Masked && first_key >= work.key_begin ? 0 : work.key_begin;
    arch::BoxOrigin origin{{0, first_key - origin_key, work.kv_origin - work.key_begin + origin_key,
                            work.kv_head, work.kv_batch}};
    arch::arrive_expecting(landed, sizeof(Tile));
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      origin.at[0] = panel * Tile::kPanelColumns;
      arch::load_box(destination.panel_row(panel, 0), map, origin, landed);
    }
  }

  // A weight of zero does not cancel a NaN, so the values of keys that no row sees are zeroed.
  // `real` has a bit for every eighth row, from row lane % 8.
  FOVEAL_DEVICE void clear_holes(typename Shared::VTile& values, std::uint32_t real) {
    constexpr int kLanesPerRow = tile::kWarpThreads / 8;
    arch::wait(shared_.holed_tile_landed, holed_tiles_.take().lap_parity);
    const int lane = tile::lane_index();
#pragma unroll 1
    for (int row = lane % 8; row < kTileKeys; row += 8, real >>= 1) {
      if ((real & 1) != 0) continue;
#pragma unroll
      for (int chunk = 0; chunk < Shared::kValueDim / 8; chunk += kLanesPerRow) {
        arch::store_shared(values.chunk(row, chunk + lane / 8), arch::Bytes16{});
      }
    }
    arch::fence_async_proxy();
    arch::sync_warp();
  }

  const Params& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kSlots> cursor_;
  tile::RingCursor<1> holed_tiles_;
};

}  // namespace foveal::gpu::dense
