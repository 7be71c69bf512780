// The partial results in memory. A lane keeps the columns that it has in an accumulator, and rows
// are interleaved in groups, so that a warp moves 512 adjacent bytes at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm80/variants.cuh"
#include "kernels/paged/topk_prefill/partials.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill {

// One lane's quarter of a row.
template <int HeadDim>
struct Partial {
  static constexpr int kPairs = HeadDim / 8;
  static constexpr int kChunks = kPairs / 4;

  struct Group {
    arch::Bytes16 chunks[kChunks][kGroupRows][tile::kRowLanes];
    PartialScale scales[kGroupRows];
  };
  static_assert(sizeof(Group) == std::size_t{kGroupRows} * partial_row_bytes(HeadDim));

  arch::Bytes16 chunks[kChunks];
  PartialScale scale;

  template <class Stored>
  FOVEAL_DEVICE void round(const tile::Accumulator<HeadDim>& values, int row, float gain) {
#pragma unroll
    for (int index = 0; index < kPairs; ++index) {
      chunks[index / 4].words[index % 4] =
          arch::pack<Stored>(values.at(row, index, 0) * gain, values.at(row, index, 1) * gain);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_bfloat16() const { return scale.factor < 0; }

  // Columns 8 * index + fragment_column() and the next.
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t pair(int index) const {
    return chunks[index / 4].words[index % 4];
  }

  FOVEAL_DEVICE void store(Group& group, unsigned row) const {
    const int quarter = tile::lane_index() % tile::kRowLanes;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      arch::store_streaming(&group.chunks[i][row][quarter], chunks[i]);
    }
    if (quarter == 0) group.scales[row] = scale;
  }

  FOVEAL_DEVICE void load(const Group& group, unsigned row) {
    const int quarter = tile::lane_index() % tile::kRowLanes;
    scale = group.scales[row];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = arch::load_streaming(&group.chunks[i][row][quarter]);
    }
  }
};

}  // namespace foveal::gpu::paged::topk_prefill
