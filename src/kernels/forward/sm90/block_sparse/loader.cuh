// The two loader warps. Both follow the plan: one loads V, and the other loads K and posts notes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "kernels/forward/sm90/block_sparse/storage.cuh"
#include "tile/grouped_tile.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {

template <class Shared, bool LoadsKeys>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    tile::RingCursor<Shared::kWorkSlots> work_cursor;
    while (true) {
      const auto at = work_cursor.take();
      shared_.work_ring.wait_full(at);
      const Work& work = shared_.work[at.slot];
      if (!work.exists()) return;
      load_item(work);
      if constexpr (LoadsKeys) post({Note::kEnd}, kEveryReader);
      shared_.work_ring.release(at);
    }
  }

 private:
  using KeyTile = typename Shared::KeyTile;
  static constexpr int kEveryReader = (1 << kItemTiles) - 1;

  // What a lane works out about its step, in the bits above the readers. The warps' bits follow, as
  // in a Note but for all three tiles.
  enum Trait : std::uint8_t { kAdjacent = 8, kEdge = 16 };

  FOVEAL_DEVICE static int traits_of(const Step& step, const Work& work) {
    const Piece first = step.pieces[0];
    const Piece last = step.pieces[kStepPieces - 1];
    int keys = 0;
#pragma unroll
    for (int i = 0; i < kStepPieces; ++i) keys += step.pieces[i].keys();
    const bool full = keys == kStepKeys;
    const int end = last.first_key() + kPieceKeys;
    const bool clear = full && first.first_key() >= work.clear_begin && end <= work.clear_end;
    // Falling offsets can garble a plan, and a step must still have a reader to release it.
    return std::max(first.readers(), 1) | (clear ? 0 : kEdge) |
           (full && end - first.first_key() == kStepKeys ? kAdjacent : 0);
  }

  FOVEAL_DEVICE static int warp_traits_of(const Choices& choices) {
    constexpr unsigned kEveryWarp = (1 << kItemWarps) - 1;
    unsigned all = kEveryWarp;
    unsigned any = 0;
#pragma unroll
    for (int i = 0; i < kStepPieces; ++i) {
      all &= choices.warps[i];
      any |= choices.warps[i];
    }
    return static_cast<int>((all ^ kEveryWarp) << Note::kPartialShift | ~any << Note::kIdleShift);
  }

  // Each lane holds one of the next 32 steps.
  FOVEAL_DEVICE void load_item(const Work& work) {
    const int count = work.step_count;
    // FP8 weights far below an earlier key's round to zero, and models often favour their first
    // key.
    const auto place = [&](int index) {
      return Shared::kFp8 ? std::max(count - 1 - index, 0) : std::min(index, count - 1);
    };
    batch_ = tile::uniform(work.batch);
    kv_head_ = tile::uniform(work.kv_head);
    for (int done = 0; done < count; done += tile::kWarpThreads) {
      const int own_idx = done + tile::lane_index();
      const Step own = work.steps[place(own_idx)];
      const bool parted = LoadsKeys && work.choices != nullptr;
      const Choices choices = parted ? work.choices[place(own_idx)] : Choices{};
      if (LoadsKeys && own_idx + tile::kWarpThreads < count) {
        arch::prefetch_global(work.steps + place(own_idx + tile::kWarpThreads));
        if (parted) arch::prefetch_global(work.choices + place(own_idx + tile::kWarpThreads));
      }
      const int own_traits = traits_of(own, work) | (parted ? warp_traits_of(choices) : 0);
#pragma unroll 1
      for (int lane = 0; lane < std::min(count - done, int{tile::kWarpThreads}); ++lane) {
        load_step(own, choices, lane, arch::shuffle(own_traits, lane));
      }
    }
  }

  FOVEAL_DEVICE void load_step(const Step& own, const Choices& choices, int lane, int traits) {
    const auto piece = [&](int index) {
      return Piece{arch::shuffle(own.pieces[index].bits, lane)};
    };
    const Piece first = piece(0);
    const auto at = cursor_.take();
    auto& target = own_tile(shared_.slots[at.slot]);
    arch::Barrier& full = shared_.kv_ring.full[at.slot];

    shared_.kv_ring.wait_empty(at);
    if (tile::lane_index() == lane) {
      if constexpr (LoadsKeys) {
        shared_.steps[at.slot] = own;
        shared_.choices[at.slot] = choices;
      }
      arch::arrive_expecting(full, sizeof(target));
    }
    arch::sync_warp();
    if ((traits & kAdjacent) != 0) {
      load_keys<kStepKeys>(target, 0, first.first_key(), kStepKeys, full);
    } else {
#pragma unroll
      for (int index = 0; index < kStepPieces; ++index) {
        const Piece next = index == 0 ? first : piece(index);
        load_keys<kPieceKeys>(target, index * kPieceKeys, next.first_key(), next.keys(), full);
      }
    }

    if constexpr (LoadsKeys) {
      const int edge = (traits & kEdge) != 0 ? Note::kEdge : 0;
      const int warps = traits >> (tile::lane_index() % 4 * kTileWarps) & Note::kWarpBits;
      post({at.slot << Note::kSlotShift | at.lap_parity | edge | warps}, traits);
      // On behalf of the warps that skip this step.
      const int warp = tile::lane_index();
      if (warp < Shared::kConsumerWarps && (traits >> (warp / tile::kWarpgroupWarps) & 1) == 0) {
        arch::arrive(shared_.kv_ring.empty[at.slot]);
      }
    }
  }

  FOVEAL_DEVICE static auto& own_tile(typename Shared::Slot& slot) {
    if constexpr (LoadsKeys) {
      return slot.k;
    } else {
      return slot.v;
    }
  }

  // Fills `Rows` rows, of which `keys` are real.
  template <int Rows>
  FOVEAL_DEVICE void load_keys(KeyTile& target, int row, int first_key, int keys,
                               arch::Barrier& landed) const {
    if (!arch::elect_one()) return;
    const KeyMaps& maps = LoadsKeys ? params_.k_maps : params_.v_maps;
    // FP8's keys come first in a short piece, and need no zeros since their scores are hidden.
    const int key = Shared::kFp8 ? first_key : keys - Rows;
    const int origin = Shared::kFp8 ? 0 : first_key;
#pragma unroll
    for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
      arch::load_box(target.panel_row(panel, row), Rows == kStepKeys ? maps.step : maps.piece,
                     {{panel * KeyTile::kPanelColumns, key, origin, kv_head_, batch_}}, landed);
    }
  }

  // The pre-pass has zeroed FP8's padding, and group 0 for an empty piece.
  template <int Rows, class T, int Channels>
  FOVEAL_DEVICE void load_keys(tile::GroupedTile<T, kStepKeys, Channels>& target, int row,
                               int first_key, int keys, arch::Barrier& landed) const {
    if (!arch::elect_one()) return;
    constexpr int kGroupBytes = Channels * kGroupKeys;
    const TransposedValues& values = params_.values;
    const std::int64_t group = values.margin_groups + batch_ * values.batch_stride +
                               kv_head_ * values.head_stride + first_key / kGroupKeys;
    arch::load_bytes(target.groups[row / kGroupKeys],
                     values.data + (keys > 0 ? group : 0) * kGroupBytes,
                     Rows / kGroupKeys * kGroupBytes, landed);
  }

  // Lane r serves reader r.
  FOVEAL_DEVICE void post(Note note, int readers) {
    const int reader = tile::lane_index();
    if (reader >= kItemTiles || (readers >> reader & 1) == 0) return;
    auto& mail = shared_.queues[reader][posted_++ % Shared::kNotes];
    mail.note = note;
    arch::arrive(mail.posted);
  }

  const Params& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kSlots> cursor_;
  unsigned posted_ = 0;
  int batch_ = 0;
  int kv_head_ = 0;
};

}  // namespace foveal::gpu::block_sparse
