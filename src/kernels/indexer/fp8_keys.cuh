// An FP8 cache. A loader warp widens its keys to the queries' type, which is exact, and the
// consumers put any scales on the products.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

// Calls `visit(key, chunk)` for this lane's runs of 16 channels, by the first of the two chunks
// that each fills. Eight lanes take half a panel of two keys, so no banks clash.
template <int Keys, int HeadDim, class Visit>
FOVEAL_DEVICE void for_own_runs(const Visit& visit) {
  const int lane = tile::lane_index();
  const int own_key = (lane >> 2 & 1) + 2 * (lane >> 4);
  const int own_chunk = 2 * (lane & 3) + (lane & 8);
#pragma unroll 2
  for (int first = 0; first < Keys; first += tile::kSwizzleRows) {
#pragma unroll
    for (int i = 0; i < HeadDim / 64; ++i)
      visit(first + i % 2 * 4 + own_key, i / 2 * 2 * tile::kPanelChunks + own_chunk);
  }
}

template <class Stored, class T, int Keys, int HeadDim>
FOVEAL_DEVICE void widen_in_place(tile::SharedTile<T, Keys, HeadDim>& keys) {
  for_own_runs<Keys, HeadDim>([&](int key, int chunk) {
    const arch::Bytes16 stored = *keys.chunk(key, chunk);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      arch::Bytes16 wide;
      tile::dequantize<Stored, 0x3210>(stored.words[2 * half], wide.words[0], wide.words[1]);
      tile::dequantize<Stored, 0x3210>(stored.words[2 * half + 1], wide.words[2], wide.words[3]);
      tile::convert<Half, T>(wide.words);
      *keys.chunk(key, chunk + half) = wide;
    }
  });
}

// A whole warp fills a tile, and its scales, with a page's keys from `first_key`. Each lane widens
// only what it has copied itself.
template <class T, int Keys, int HeadDim>
FOVEAL_DEVICE void load_fp8_keys(tile::SharedTile<T, Keys, HeadDim>& keys, float (&scales)[Keys],
                                 const SelectProblem& problem, int page, int first_key) {
  const Rows& cache = problem.keys;
  const char* const start =
      static_cast<const char*>(cache.data) + cache.strides.offset(page, first_key, 0);
  for_own_runs<Keys, HeadDim>([&](int key, int chunk) {
    arch::copy_async(keys.chunk(key, chunk), start + key * cache.strides.token + 8 * chunk,
                     8 * chunk < problem.head_dim);
  });
  arch::commit_copies();
  if (problem.key_scale.data != nullptr) {
#pragma unroll
    for (int key = 0; key < Keys; key += tile::kWarpThreads) {
      const int own = key + tile::lane_index();
      scales[own] = problem.key_scale.at(page, first_key + own, 0);
    }
  }
  arch::wait_for_copies<0>();
  cache.dtype == E4M3::kDType ? widen_in_place<E4M3>(keys) : widen_in_place<E5M2>(keys);
}

// For tile::scale_keys, from the scale of the products' first key.
struct KeyScales {
  const float* first;

  [[nodiscard]] FOVEAL_DEVICE tile::Vector<float, 4> of_step(int step) const {
    const float* const own = first + 16 * step + tile::fragment_column();
    const auto low = tile::load_vector<2>(own);
    const auto high = tile::load_vector<2>(own + 8);
    return {{low.elements[0], low.elements[1], high.elements[0], high.elements[1]}};
  }
};

}  // namespace foveal::gpu::indexer
