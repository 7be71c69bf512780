// A warp's two products with a block.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/block_softmax.cuh"
#include "kernels/paged/topk_prefill/sm80/queries.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"

namespace foveal::gpu::paged::topk_prefill::sm80 {

template <class T, int HeadDim>
FOVEAL_DEVICE void score(BlockScores (&scores)[kBands], const Queries<HeadDim>& queries,
                         tile::SharedTile<T, kListBlockKeys, HeadDim>& keys, int head_dim) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) scores[band] = {};
#pragma unroll
  for (int chunk = 0; chunk < Queries<HeadDim>::kChunks; ++chunk) {
    std::uint32_t left[2 * kBands][4];
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i)
      queries.operand(left[i], i % kBands, 2 * chunk + i / kBands, head_dim);
    const arch::Bytes16* const first = keys.chunk(tile::fragment_row(0), own_chunk(chunk));
#pragma unroll
    for (int key = 0; key < kListBlockKeys; key += 8) {
      const arch::Bytes16 right = arch::load_shared(first + key * tile::kPanelChunks);
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const int word = i / kBands * 2;
        arch::mma<T>(scores[i % kBands].values + key / 2, left[i], right.words[word],
                     right.words[word + 1]);
      }
    }
  }
}

template <class T, int HeadDim>
FOVEAL_DEVICE void weigh_values(tile::Accumulator<HeadDim> (&output)[kBands],
                                const tile::Operand<T, kListBlockKeys> (&weights)[kBands],
                                tile::SharedTile<T, kListBlockKeys, HeadDim>& values) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) output[band] = {};
#pragma unroll
  for (int step = 0; step < kListBlockKeys / 16; ++step) {
#pragma unroll
    for (int column = 0; column < HeadDim; column += 16) {
      std::uint32_t words[4];
      arch::load_transposed_matrices(
          words, values.fragment(0, column / 16) + 16 * step * tile::kPanelChunks);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        float* const sums = output[band].values + column / 2;
        arch::mma<T>(sums, weights[band].steps[step], words[0], words[1]);
        arch::mma<T>(sums + 4, weights[band].steps[step], words[2], words[3]);
      }
    }
  }
}

}  // namespace foveal::gpu::paged::topk_prefill::sm80
