// Rows of 16-bit elements in shared memory, with a gap after each in place of a swizzle, so that
// any multiple of 16 serves as their width.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/forward/short_keys/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::short_keys {

// A piece's keys are stored so that the tensor cores give each thread kLaneKeys neighbours: column
// 8 g + 2 c + s is key 8 c + 2 g + s. A thread then reads its share of a bias in one access.
constexpr int row_of_key(int key) { return (key & ~0x1E) | (key & 6) << 2 | (key & 0x18) >> 2; }

template <int Width>
struct PaddedRows {
  static constexpr int kRowBytes = row_bytes(Width);
  static constexpr int kCopyLanes = Width % 64 == 0 ? 8 : 4;  // to a row
  static constexpr int kCopyRows = tile::kWarpThreads / kCopyLanes;

  char* data;

  [[nodiscard]] FOVEAL_DEVICE PaddedRows from(int row) const { return {data + row * kRowBytes}; }

  // This lane's row, among those that a warp copies at once.
  FOVEAL_DEVICE static int copied_row() { return tile::lane_index() / kCopyLanes; }

  // Starts to copy this lane's share of a row. Zeros land from column `width`.
  FOVEAL_DEVICE void copy(int row, const std::uint16_t* source, int width) const {
    const int own = 8 * (tile::lane_index() % kCopyLanes);
#pragma unroll
    for (int first = 0; first < Width; first += 8 * kCopyLanes) {
      if (first + 8 * kCopyLanes <= Width || first + own < Width) {
        arch::copy_async(data + row * kRowBytes + 2 * (first + own), source + first + own,
                         first + own < width);
      }
    }
  }

  // The same rows from this lane's place in a fragment whose first two words are the first 8
  // columns, or the first 8 rows.
  [[nodiscard]] FOVEAL_DEVICE PaddedRows columns_first(int lane) const {
    return {data + lane % 16 * kRowBytes + lane / 16 * 16};
  }

  [[nodiscard]] FOVEAL_DEVICE PaddedRows rows_first(int lane) const {
    return {data + (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16};
  }

  // Of 16 by 16 elements.
  [[nodiscard]] FOVEAL_DEVICE const void* square(int row_step, int column_step) const {
    return data + row_step * 16 * kRowBytes + column_step * 32;
  }
};

}  // namespace foveal::gpu::forward::short_keys
