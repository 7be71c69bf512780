// An FP8 cache. Its keys land in the later half of a tile's panels, and are widened in place to the
// queries' type, which is exact. The consumers put any scales on the products.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

// The chunk of a tile's row at which its stored bytes start.
template <int HeadDim>
inline constexpr int kFirstStoredChunk = HeadDim / tile::kChunkBytes;

// Eight lanes take one chunk of eight keys, so no banks clash.
template <class Stored, int Count, class T, int Keys, int HeadDim>
FOVEAL_DEVICE void widen_from(tile::SharedTile<T, Keys, HeadDim>& keys, int first_key) {
  constexpr int kAtOnce = 4;                                   // chunks in a lane
  constexpr int kLaneChunks = kFirstStoredChunk<HeadDim> / 4;  // of one key
  constexpr int kStepKeys = kAtOnce / kLaneChunks * tile::kSwizzleRows;
  const int lane = tile::lane_index();
  const auto chunk_of = [&](int i) { return i % kLaneChunks * 4 + lane / tile::kSwizzleRows; };
#pragma unroll 1
  for (int first = first_key; first < first_key + Count; first += kStepKeys) {
    const auto place = [&](int i, int chunk) {
      const int skipped = first + i / kLaneChunks * tile::kSwizzleRows;
      return keys.chunk(lane % tile::kSwizzleRows, chunk) + skipped * tile::kPanelChunks;
    };
    arch::Bytes16 stored[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      stored[i] = arch::load_shared(place(i, kFirstStoredChunk<HeadDim> + chunk_of(i)));
    arch::sync_warp();
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const std::uint32_t* const words = stored[i / 2].words + i % 2 * 2;
      arch::Bytes16 wide;
      tile::dequantize<Stored, 0x3210>(words[0], wide.words[0], wide.words[1]);
      tile::dequantize<Stored, 0x3210>(words[1], wide.words[2], wide.words[3]);
      tile::convert<Half, T>(wide.words);
      arch::store_shared(place(i / 2, 2 * chunk_of(i / 2) + i % 2), wide);
    }
  }
}

// A whole warp calls it, once `Count` keys have landed.
template <int Count, class Tile>
FOVEAL_DEVICE void widen(Tile& keys, int first_key, DType stored) {
  stored == E4M3::kDType ? widen_from<E4M3, Count>(keys, first_key)
                         : widen_from<E5M2, Count>(keys, first_key);
}

// A whole warp copies those of a page's `Count` keys from `first_key`, if there are any.
template <int Count>
FOVEAL_DEVICE void copy_scales(float* target, const Scales& scales, int page, int first_key) {
  if (scales.data == nullptr) return;
#pragma unroll
  for (int key = 0; key < Count; key += tile::kWarpThreads)
    target[key + tile::lane_index()] = scales.at(page, first_key + key + tile::lane_index(), 0);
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
