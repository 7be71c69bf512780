// The partial results in memory. A lane keeps the columns that it has in an accumulator, and rows
// are interleaved in groups, so that a warp moves 512 adjacent bytes at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/nan_max.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm80/variants.cuh"
#include "kernels/paged/listed/partials.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::listed {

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

  // The normalised output is `factor` times the accumulator's row. All lanes call it.
  FOVEAL_DEVICE void round(const tile::Accumulator<HeadDim>& values, int row, float factor,
                           float level) {
    const float largest = largest_magnitude(values, row);
    const float slope = arch::reciprocal(largest) * kLargestInteger;
#pragma unroll
    for (int index = 0; index < kPairs; ++index) {
      const auto code = [&](int side) {
        return arch::float_bits(arch::fma(values.at(row, index, side), slope, kZero));
      };
      chunks[index / 4].words[index % 4] = arch::permute_bytes(code(0), code(1), 0x5410);
    }
    scale = {level, largest * (1 / kLargestInteger) * factor};
  }

  // The integer of column 8 * index + fragment_column() + side.
  [[nodiscard]] FOVEAL_DEVICE float at(int index, int side) const {
    const std::uint32_t code = chunks[index / 4].words[index % 4] >> (kBits * side);
    return arch::float_from_bits(arch::choose_bits((1U << kBits) - 1, code, kExponent)) - kZero;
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

 private:
  static constexpr int kBits = 16;
  // Adding 2^23 rounds a number to an integer, which then lies in the low bits.
  static constexpr std::uint32_t kExponent = 0x4B000000;
  static constexpr float kZero = (1 << 23) + (1 << (kBits - 1));
  static constexpr float kLargestInteger = (1 << (kBits - 1)) - 1;

  // Never so small that the slope overflows. A NaN reaches the step, as the integers cannot hold
  // it.
  FOVEAL_DEVICE static float largest_magnitude(const tile::Accumulator<HeadDim>& values, int row) {
    float sides[2] = {0x1p-110F, arch::abs(values.at(row, 0, 0))};
#pragma unroll
    for (int i = 1; i < 2 * kPairs; ++i) {
      sides[i % 2] = arch::max_or_nan(sides[i % 2], arch::abs(values.at(row, i / 2, i % 2)));
    }
    float largest = arch::max_or_nan(sides[0], sides[1]);
#pragma unroll
    for (int distance = 1; distance < tile::kRowLanes; distance *= 2) {
      largest = arch::max_or_nan(largest, arch::shuffle_xor(largest, distance));
    }
    return largest;
  }
};

}  // namespace foveal::gpu::paged::listed
