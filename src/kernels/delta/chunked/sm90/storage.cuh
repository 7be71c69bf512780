#pragma once

#include "arch/sm90/barrier.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

inline constexpr int kPanelColumns = tile::kPanelBytes / 2;

template <int KeyDim, bool PerChannel>
struct SlotTiles : ChunkTiles<KeyDim, PerChannel> {
  tile::SharedTile<BFloat16, kChunkTokens, kBlockValues> values;  // then the output
};

constexpr int slots_for(int key_dim, bool per_channel) {
  return key_dim > 128 && per_channel ? 5 : 10;
}

template <int KeyDim, bool PerChannel>
struct Storage : ChunkStorage<KeyDim, PerChannel, SlotTiles<KeyDim, PerChannel>,
                              slots_for(KeyDim, PerChannel)> {
  // The widest states leave registers for only one warpgroup of preparers.
  static constexpr int kPreparingWarps = KeyDim > 128 ? 4 : 8;
  static constexpr int kThreads = (kStateWarps + kPreparingWarps) * tile::kWarpThreads;
  // Or a warp could wait for a slot two laps ahead, which a barrier's parity cannot tell.
  static_assert(Storage::kSlots >= kPreparingWarps);

  arch::Barrier landed[Storage::kSlots];
  // Whether a preparer's first chunk has landed. If a block asked for all of them at once, the very
  // first would queue behind the others.
  arch::Barrier started[kPreparingWarps];
  tile::Ring<Storage::kSlots> ring;
};

}  // namespace foveal::gpu::delta::chunked::sm90
