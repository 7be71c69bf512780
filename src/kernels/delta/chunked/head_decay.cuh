// Prepares a chunk's products when a head's channels share one decay (Gated DeltaNet). The decay
// then leaves the sums, so q and k are used as they came. One warp does it.
#pragma once

#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class Shared>
FOVEAL_DEVICE ChunkProducts plain_products(typename Shared::Tiles& tiles) {
  using T = typename Shared::Element;
  ChunkProducts products;
  TokenMatrix query_squares{};
#pragma unroll
  for (int step = 0; step < Shared::kKeyDim / 16; ++step) {
    // The state's products are in bf16, for its range.
    const auto load = [](Fragment& words, void* address) {
      arch::load_matrices(words, address);
      if constexpr (!std::is_same_v<T, BFloat16>) {
        tile::convert<T, BFloat16>(words);
        arch::store_matrices(address, words);
      }
    };
    Fragment queries;
    Fragment keys;
    load(queries, tiles.readers.fragment(0, step));
    load(keys, tiles.end_keys[0].fragment(0, step));
    add_products<BFloat16>(query_squares, queries, queries);
    add_products<BFloat16>(products.query_key, queries, keys);
    add_products<BFloat16>(products.key_key, keys, keys);
  }
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    products.key_squares[row] = diagonal(products.key_key, row);
    products.query_squares[row] = diagonal(query_squares, row);
  }
  return products;
}

// Lane j has token j's log decay, or 0 past the chunk's end.
template <class Factors>
FOVEAL_DEVICE void apply_head_decay(ChunkProducts& products, Factors& factors, float gate) {
  // The floor's decay is 0 in fp32. A stronger gate would only cancel digits in the differences.
  constexpr float kFloor = -90;
  const float exponent = tile::running_sum((gate < kFloor ? kFloor : gate) * kLog2E);
  const float total = arch::shuffle(exponent, kChunkTokens - 1);
  const int lane = tile::lane_index();
  if (lane < kChunkTokens) factors.update_scale.at(lane) = arch::exp2(total - exponent);
  if (lane == 0) factors.decay[0].at(0) = arch::exp2(total);

  float row_exponent[tile::kThreadRows];
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    row_exponent[row] = arch::shuffle(exponent, tile::fragment_row(row));
    products.decay[row] = arch::exp2(row_exponent[row]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = i / 2;
    const float column_exponent =
        arch::shuffle(exponent, 8 * group + tile::fragment_column() + i % 2);
#pragma unroll
    for (int row = group; row < tile::kThreadRows; ++row) {
      const float decay = arch::exp2(row_exponent[row] - column_exponent);
      products.key_key.at(row, group, i % 2) *= decay;
      products.query_key.at(row, group, i % 2) *= decay;
    }
  }
}

}  // namespace foveal::gpu::delta::chunked
