#pragma once

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

// Each has a preparing warp. Their number sets the speed, so the values stay out of them.
constexpr int slots_for(int key_dim, bool per_channel) {
  if (key_dim <= 128) return 5;
  return per_channel ? 2 : 4;
}

// Where a state warp transposes its 16 channels of v, and then of the output.
struct TokenRows {
  arch::Bytes16 chunks[2][kChunkTokens];

  // No banks clash for one half of eight tokens, nor for both halves of four.
  FOVEAL_DEVICE arch::Bytes16* at(int token, int half) { return &chunks[half][token ^ (4 * half)]; }
};

template <int KeyDim, bool PerChannel>
struct Storage : ChunkStorage<KeyDim, PerChannel, ChunkTiles<KeyDim, PerChannel>,
                              slots_for(KeyDim, PerChannel)> {
  static constexpr int kThreads = (kStateWarps + Storage::kSlots) * tile::kWarpThreads;

  TokenRows token_rows[kStateWarps];
  tile::Ring<Storage::kSlots> ring;
};

}  // namespace foveal::gpu::delta::chunked::sm80
