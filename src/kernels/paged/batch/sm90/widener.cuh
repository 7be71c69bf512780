// One of the four warps that turn an FP8 cache's tiles into fp16.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "core/half.h"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "tile/dequantize.cuh"
#include "tile/key_scales.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

// A row of one tile of an array. Each chunk's address is one instruction from it, and since that
// depends on the slot, ptxas does not keep them all in registers.
template <class Tile>
struct RowOfSlot {
  Tile* tiles;
  int offset;

  FOVEAL_DEVICE RowOfSlot(Tile* all, int slot, int row)
      : tiles(all),
        offset(slot * sizeof(Tile) + row * tile::kPanelBytes +
               row % tile::kSwizzleRows * tile::kChunkBytes) {}

  [[nodiscard]] FOVEAL_DEVICE void* chunk(int index) const {
    return reinterpret_cast<char*>(tiles->panel_row(index / tile::kPanelChunks, 0)) +
           (offset ^ index % tile::kPanelChunks * tile::kChunkBytes);
  }
};

// Each lane has a row of its own, so no banks clash. `wait` comes before the first store.
template <class Fp8, class Shared, class Wait>
FOVEAL_DEVICE void widen(Shared& shared, int slot, int stage, int warp, const Wait& wait) {
  constexpr int kRuns = Shared::kTileKeys / tile::kWarpThreads;
  constexpr int kChunks = Shared::kHeadDim / tile::kChunkBytes * kRuns / kWideners;
  constexpr int kAhead = 3;
  const int row = warp % kRuns * tile::kWarpThreads + tile::lane_index();
  const int first = kRuns == kWideners ? 0 : warp / kRuns * kChunks;
  const RowOfSlot source(shared.stages, stage, row);
  const RowOfSlot target(shared.slots, slot, row);
  arch::Bytes16 narrow[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) narrow[i] = arch::load_shared(source.chunk(first + i));
  wait();
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      arch::Bytes16 wide;
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        tile::dequantize<Fp8, 0x3210>(narrow[i % kAhead].words[2 * half + word],
                                      wide.words[2 * word], wide.words[2 * word + 1]);
      }
      arch::store_shared(target.chunk(2 * (first + i) + half), wide);
    }
    if (i + kAhead < kChunks)
      narrow[i % kAhead] = arch::load_shared(source.chunk(first + i + kAhead));
  }
}

template <int Keys>
FOVEAL_DEVICE void apply_gain(tile::ValueGain& gain, TileExtras<Keys, true>& extras) {
  float scales[Keys / tile::kWarpThreads];
  float* const own = extras.v_scales + tile::lane_index();
#pragma unroll
  for (int i = 0; i < Keys / tile::kWarpThreads; ++i) scales[i] = own[i * tile::kWarpThreads];
  extras.gain_change = gain.apply<tile::kWarpThreads>(scales);
  extras.inverse_gain = gain.inverse();
#pragma unroll
  for (int i = 0; i < Keys / tile::kWarpThreads; ++i) own[i * tile::kWarpThreads] = scales[i];
}

template <class Fp8, class Shared>
FOVEAL_DEVICE void run_widener(const Params& params, Shared& shared, int warp) {
  tile::RingCursor<Shared::kStages> from;
  tile::RingCursor<Shared::kSlots> to;
  for_each_work(shared, [&](const Work& work, int /*slot*/) {
    tile::ValueGain gain;
#pragma unroll 1
    for (int left = 2 * tile::uniform(work.tiles); left > 0; --left) {
      shared.stage_ring.wait_full(from);
      widen<Fp8>(shared, to.slot, from.slot, warp, [&] { shared.kv_ring.wait_empty(to); });
      if (warp == 0 && left % 2 == 0) {
        const auto note = shared.notes[to.slot] = shared.stage_notes[from.slot];
        if (params.scales_vary) apply_gain(gain, shared.extras[note.extras()]);
      }
      arch::fence_async_proxy();
      arch::sync_warp();
      if (arch::elect_one()) {
        arch::arrive(shared.kv_ring.full[to.slot]);
        arch::arrive(shared.stage_ring.empty[from.slot]);
      }
      arch::sync_warp();
      from.take();
      to.take();
    }
  });
}

}  // namespace foveal::gpu::paged::batch
