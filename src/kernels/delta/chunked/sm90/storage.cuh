#pragma once

#include "arch/sm90/barrier.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

inline constexpr int kPreparingWarps = 8;
inline constexpr int kThreads = (kStateWarps + kPreparingWarps) * tile::kWarpThreads;
inline constexpr int kSlots = 10;
// Or a warp could wait for a slot two laps ahead, which a barrier's parity cannot tell.
static_assert(kSlots >= kPreparingWarps);

template <int KeyDim>
struct SlotTiles : ChunkTiles<KeyDim> {
  tile::SharedTile<BFloat16, kChunkTokens, kBlockValues> values;  // then the output
};

template <class T, int KeyDim, bool PerChannel>
struct Storage : ChunkStorage<T, KeyDim, PerChannel, SlotTiles<KeyDim>, kSlots> {
  arch::Barrier landed[kSlots];
  tile::Ring<kSlots> ring;
};

}  // namespace foveal::gpu::delta::chunked::sm90
