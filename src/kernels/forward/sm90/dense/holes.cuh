#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// A weight of zero does not cancel a NaN, so a warp zeroes the values of keys that no row sees.
// `real_keys(key)` has a bit for every eighth key of the tile, from `key`.
template <class T, int Keys, int Width, class RealKeys>
FOVEAL_DEVICE void clear_holes(tile::SharedTile<T, Keys, Width>& values,
                               const RealKeys& real_keys) {
  constexpr int kLanesPerRow = tile::kWarpThreads / 8;
  const int lane = tile::lane_index();
  std::uint32_t real = real_keys(lane % 8);
#pragma unroll 1
  for (int row = lane % 8; row < Keys; row += 8, real >>= 1) {
    if ((real & 1) != 0) continue;
#pragma unroll
    for (int chunk = 0; chunk < Width / 8; chunk += kLanesPerRow)
      arch::store_shared(values.chunk(row, chunk + lane / 8), arch::Bytes16{});
  }
  arch::fence_async_proxy();
  arch::sync_warp();
}

}  // namespace foveal::gpu::dense
