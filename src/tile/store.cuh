// Writes a warp's accumulator to rows that may lie anywhere in global memory.
// `row_offset(row)` gives the element offset of the warp's row 0 to 15, or kNoRow to skip it.
// Rows are aligned to 16 bytes, and `width` is a multiple of 8.
#pragma once

#include <cstdint>
#include <limits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "core/half.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

inline constexpr std::int64_t kNoRow = std::numeric_limits<std::int64_t>::min();

// One panel of a warp's rows, on its way from fragments to whole cache lines.
using StoreStaging = SharedTile<Half, kWarpRows, kPanelBytes / sizeof(Half)>;

template <int Columns, class RowOffset>
FOVEAL_DEVICE void store_rows(float* out, int width, const Accumulator<Columns>& values,
                              const float (&factors)[kThreadRows], const RowOffset& row_offset) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const std::int64_t offset = row_offset(fragment_row(row));
    if (offset == kNoRow) continue;
    float* const first = out + offset + fragment_column();
#pragma unroll
    for (int group = 0; group < Accumulator<Columns>::kGroups; ++group) {
      if (8 * group >= width) continue;
      store_vector<2>(first + 8 * group, {{values.at(row, group, 0) * factors[row],
                                           values.at(row, group, 1) * factors[row]}});
    }
  }
}

template <class T, int Columns, class RowOffset>
FOVEAL_DEVICE void store_rows(T* out, int width, const Accumulator<Columns>& values,
                              const float (&factors)[kThreadRows], const RowOffset& row_offset,
                              StoreStaging& staging) {
  constexpr int kGroups = Accumulator<Columns>::kGroups;
  constexpr int kRowsPerPass = kWarpThreads / kPanelChunks;
  constexpr int kPasses = kWarpRows / kRowsPerPass;
  const int lane = lane_index();
  const int own_chunk = lane % kPanelChunks;

  T* targets[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const std::int64_t offset = row_offset(pass * kRowsPerPass + lane / kPanelChunks);
    targets[pass] = offset == kNoRow ? nullptr : out + offset + 8 * own_chunk;
  }

#pragma unroll
  for (int first_group = 0; first_group < kGroups; first_group += kPanelChunks) {
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks && first_group + chunk < kGroups; chunk += 2) {
      std::uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2;
        const int group = first_group + chunk + i / 2;
        packed[i] = arch::pack<T>(values.at(row, group, 0) * factors[row],
                                  values.at(row, group, 1) * factors[row]);
      }
      arch::store_matrices(staging.chunk(lane % kWarpRows, chunk + lane / kWarpRows), packed);
    }
    arch::sync_warp();
    arch::Bytes16 chunks[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      chunks[pass] =
          arch::load_shared(staging.chunk(pass * kRowsPerPass + lane / kPanelChunks, own_chunk));
    }
    arch::sync_warp();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (targets[pass] != nullptr && 8 * (first_group + own_chunk) < width) {
        arch::store_global(targets[pass] + 8 * first_group, chunks[pass]);
      }
    }
  }
}

}  // namespace foveal::tile
