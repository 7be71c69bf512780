#pragma once

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

// Each has a preparing warp. Their number sets the speed, so the values stay out of them.
inline constexpr int kSlots = 5;
inline constexpr int kThreads = (kStateWarps + kSlots) * tile::kWarpThreads;

// Where a state warp transposes its 16 channels of v, and then of the output.
struct TokenRows {
  arch::Bytes16 chunks[2][kChunkTokens];

  // No banks clash for one half of eight tokens, nor for both halves of four.
  FOVEAL_DEVICE arch::Bytes16* at(int token, int half) { return &chunks[half][token ^ (4 * half)]; }
};

template <class T, int KeyDim, bool PerChannel>
struct Storage : ChunkStorage<T, KeyDim, PerChannel, ChunkTiles<KeyDim>, kSlots> {
  TokenRows token_rows[kStateWarps];
  tile::Ring<kSlots> ring;
};

}  // namespace foveal::gpu::delta::chunked::sm80
