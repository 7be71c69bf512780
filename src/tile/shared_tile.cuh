// A matrix in shared memory, in the one layout that both TMA and wgmma understand.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "tile/warp.cuh"

namespace foveal::tile {

inline constexpr int kPanelBytes = 128;
inline constexpr int kChunkBytes = sizeof(arch::Bytes16);
inline constexpr int kPanelChunks = kPanelBytes / kChunkBytes;
inline constexpr int kSwizzleRows = 8;

// Columns are cut into panels 128 bytes wide, stored one after another. Within a panel's row the
// 16-byte chunks are permuted by the row's number, which spreads a column over all banks.
template <class T, int Rows, int Columns>
struct alignas(kPanelBytes* kSwizzleRows) SharedTile {
  static_assert(Rows % kSwizzleRows == 0);
  static constexpr int kPanelColumns = kPanelBytes / sizeof(T);
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);

  arch::Bytes16 chunks[kPanels][Rows][kPanelChunks];

  FOVEAL_DEVICE arch::Bytes16* panel_row(int panel, int row) { return chunks[panel][row]; }

  FOVEAL_DEVICE arch::Bytes16* chunk(int row, int chunk_idx) {
    return &chunks[chunk_idx / kPanelChunks][row][(chunk_idx ^ row) & (kPanelChunks - 1)];
  }

  // This lane's address for moving the 16 x 16 elements at (first_row, 16 * step) as a fragment.
  FOVEAL_DEVICE arch::Bytes16* fragment(int first_row, int step) {
    const int lane = lane_index();
    return chunk(first_row + lane % kWarpRows, 2 * step + lane / kWarpRows);
  }

  // The descriptor of the 16 columns from 16 * step, for a product that sums over columns.
  [[nodiscard]] FOVEAL_DEVICE std::uint64_t column_step(int step) const {
    const int bytes = step * kStepBytes;
    return descriptor(bytes / kPanelBytes * kPanelStrideBytes + bytes % kPanelBytes, 0);
  }

  // The descriptor of the 16 rows from 16 * step, for a product that sums over rows.
  [[nodiscard]] FOVEAL_DEVICE std::uint64_t row_step(int step) const {
    return descriptor(step * 16 * kPanelBytes, kPanelStrideBytes);
  }

 private:
  static constexpr int kStepBytes = 32;
  static constexpr int kPanelStrideBytes = Rows * kPanelBytes;

  [[nodiscard]] FOVEAL_DEVICE std::uint64_t descriptor(int offset_bytes, int leading_bytes) const {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint64_t kRowGroupStride = std::uint64_t{kSwizzleRows * kPanelBytes / 16} << 32;
    // Only the addend differs between steps, so each costs one instruction.
    const std::uint32_t start = (arch::shared_address(this) & 0x3FFFFU) >> 4;
    const std::uint32_t low = start + (offset_bytes / 16 + (leading_bytes / 16 << 16));
    return kSwizzle128 | kRowGroupStride | low;
  }
};

// The descriptor of a small operand that is stored as plain 8 x 8 matrices of 128 bytes each.
// The strides are between matrices along the summed axis, and along the other.
FOVEAL_DEVICE std::uint64_t unswizzled_descriptor(const void* first, int summed_stride_bytes,
                                                  int other_stride_bytes, int offset_bytes = 0) {
  const std::uint32_t low = ((arch::shared_address(first) & 0x3FFFFU) >> 4) +
                            (offset_bytes / 16 + (summed_stride_bytes / 16 << 16));
  return static_cast<std::uint64_t>(other_stride_bytes / 16) << 32 | low;
}

}  // namespace foveal::tile
