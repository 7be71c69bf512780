// The loader warp: streams each work item's tiles of K and V into the ring.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/forward/sm90/dense/holes.cuh"
#include "kernels/forward/sm90/dense/key_tiles.cuh"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/dense/value_groups.cuh"
#include "tile/masks.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    if (Shared::kFp8) arch::wait_for_previous_kernel();  // which transposes V
    for_each_work(shared_, [&](const Work& work) {
      // Apart, so that the usual path is short and straight: it starts from a cold instruction
      // cache.
      if (!Shared::kFp8 && params_.problem.batch_invariant) [[unlikely]] {
        load_item<false, !Shared::kFp8>(work);
      } else if (params_.mask_summary.seen.words == nullptr) {
        load_item<false>(work);
      } else {
        arch::wait_for_previous_kernel();  // which may be writing the summary
        load_item<true>(work);
      }
    });
    shared_.kv_ring.pass_empty(cursor_.take());  // see Consumer::run
  }

 private:
  static constexpr int kTileKeys = Shared::kTileKeys;

  template <bool Masked, bool Anchored = false>
  FOVEAL_DEVICE void load_item(const Work& work) {
    KeyTiles<Shared, Masked> tiles(params_, work, Shared::kFp8 ? kGroupKeys : 1, Anchored);
    bool asked_for_next = false;
    bool last = false;
    while (!last) {
      const TileNote note = tiles.next();
      last = (note.flags & TileNote::kLast) != 0;
      if (!asked_for_next && tiles.nears_end(note)) {
        if (tile::lane_index() == 0) arch::arrive(shared_.work_wanted);
        asked_for_next = true;
      }

      // An anchored tile may pass the keys that the sequence's rows see.
      const bool overhangs = Anchored && note.first_key + kTileKeys > seen_end(work);
      // Such a tile, or one of FP8 or of a block pattern, may pass the tensor's end, which TMA sees
      // only from token 0. Hidden keys need no zeros in K.
      const bool from_start =
          Shared::kFp8 || overhangs || (Masked && note.first_key >= work.key_begin);

      const auto k_at = cursor_.take();
      shared_.kv_ring.wait_empty(k_at);
      if (arch::elect_one()) {
        shared_.notes[k_at.slot] = note;
        load_tile(shared_.slots[k_at.slot].k, params_.k_map, work, note.first_key, from_start,
                  shared_.kv_ring.full[k_at.slot]);
      }

      const auto v_at = cursor_.take();
      auto& values = shared_.slots[v_at.slot].v;
      arch::Barrier& full = shared_.kv_ring.full[v_at.slot];
      const bool holes = overhangs || (Masked && (note.flags & TileNote::kHoles) != 0);
      arch::Barrier& landed = holes ? shared_.holed_tile_landed : full;
      shared_.kv_ring.wait_empty(v_at);
      if constexpr (Shared::kFp8) {
        if (arch::elect_one()) load_groups(values, params_, work, note.first_key, landed);
      } else if (arch::elect_one()) {
        load_tile(values, params_.v_map, work, note.first_key, from_start, landed);
      }
      if (holes) {
        clear(values, [&](int key) {
          const int first = note.first_key + key;
          if constexpr (Masked) return tiles.real_keys(first);
          return tile::every_eighth_from(first, work.key_begin) &
                 ~tile::every_eighth_from(first, work.key_end);
        });
        if (tile::lane_index() == 0) arch::arrive(full);
      }
    }
  }

  // Only with an offset can a sequence's last row come before its last key.
  [[nodiscard]] FOVEAL_DEVICE int seen_end(const Work& work) const {
    return params_.problem.has_q_offset ? work.key_end : work.real_key_end;
  }

  template <class Tile>
  FOVEAL_DEVICE static void load_tile(Tile& destination, const arch::TensorMap& map,
                                      const Work& work, int first_key, bool from_start,
                                      arch::Barrier& landed) {
    const int key = first_key - work.key_begin;
    arch::BoxOrigin origin{{0, from_start ? work.kv_origin + key : key,
                            from_start ? 0 : work.kv_origin, work.kv_head, work.kv_batch}};
    arch::arrive_expecting(landed, sizeof(Tile));
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      origin.at[0] = panel * Tile::kPanelColumns;
      arch::load_box(destination.panel_row(panel, 0), map, origin, landed);
    }
  }

  template <class RealKeys>
  FOVEAL_DEVICE void clear(typename Shared::VTile& values, const RealKeys& real_keys) {
    arch::wait(shared_.holed_tile_landed, holed_tiles_.take().lap_parity);
    if constexpr (Shared::kFp8) {
      const int key = 2 * (tile::lane_index() % 4);
      clear_keys(values, {real_keys(key), real_keys(key + 1)});
      arch::fence_async_proxy();
      arch::sync_warp();
    } else {
      clear_holes(values, real_keys);
    }
  }

  const Params& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kSlots> cursor_;
  tile::RingCursor<1> holed_tiles_;
};

}  // namespace foveal::gpu::dense
