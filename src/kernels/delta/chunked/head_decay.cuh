// Prepares a chunk's products when a head's channels share one decay (Gated DeltaNet). The decay
// then leaves the sums, so q and k are used as they came. One warp does it.
#pragma once

#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class T, Use For, int KeyDim>
FOVEAL_DEVICE ChunkProducts plain_products(ChunkTiles<KeyDim, false>& tiles) {
  const auto place = tile::FragmentPlace::columns_first();
  // The state's products are in bf16, for its range.
  const auto load = [&](Fragment& words, int row, int step) {
    void* const address = place.in(tiles.readers, row, step);
    arch::load_matrices(words, address);
    if constexpr (!std::is_same_v<T, BFloat16>) {
      tile::convert<T, BFloat16>(words);
      arch::store_matrices(address, words);
    }
  };
  ChunkProducts products;
  TokenMatrix query_squares{};
#pragma unroll 4
  for (int step = 0; step < KeyDim / 16; ++step) {
    Fragment keys;
    load(keys, kKeyRow, step);
    add_products<BFloat16>(products.key_key, keys, keys);
    if constexpr (For != Use::map) {
      Fragment queries;
      load(queries, kQueryRow, step);
      add_products<BFloat16>(query_squares, queries, queries);
      add_products<BFloat16>(products.query_key, queries, keys);
    }
  }
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    products.key_squares[row] = diagonal(products.key_key, row);
    if constexpr (For != Use::map) products.query_squares[row] = diagonal(query_squares, row);
  }
  return products;
}

// Lane j has token j's log decay, or 0 past the chunk's end.
template <class Factors>
FOVEAL_DEVICE void apply_head_decay(ChunkProducts& products, Factors& factors, float gate) {
  const float exponent = tile::running_sum<kChunkTokens>(head_exponent(gate));
  const float total = arch::shuffle(exponent, kChunkTokens - 1);
  const int lane = tile::lane_index();
  if (lane < kChunkTokens) factors.end_key_scale.at(lane) = arch::exp2(total - exponent);
  if (lane == 0) factors.decay[0].at(0) = arch::exp2(total);

#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    products.exponent[row] = arch::shuffle(exponent, tile::fragment_row(row));
    products.decay[row] = arch::exp2(products.exponent[row]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int group = i / 2;
    const float column_exponent =
        arch::shuffle(exponent, 8 * group + tile::fragment_column() + i % 2);
#pragma unroll
    for (int row = group; row < tile::kThreadRows; ++row) {
      const float decay = arch::exp2(products.exponent[row] - column_exponent);
      products.key_key.at(row, group, i % 2) *= decay;
      products.query_key.at(row, group, i % 2) *= decay;
    }
  }
}

}  // namespace foveal::gpu::delta::chunked
