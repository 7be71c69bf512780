// Moves fragments to and from the squares of records.h.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/records.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

// What a pair in bf16 lacks of two numbers.
FOVEAL_DEVICE std::uint32_t remainder_of(float left, float right, std::uint32_t pair) {
  return arch::pack<BFloat16>(left - tile::unpack<BFloat16>(pair, 0),
                              right - tile::unpack<BFloat16>(pair, 1));
}

// `words` is this lane's first word of the square.
FOVEAL_DEVICE void store_fragment(std::uint32_t* words, const std::uint32_t (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i * tile::kWarpThreads] = fragment[i];
}

// Stores a warp's 16 rows of a state. With `Remainder`, it stores their rounding errors instead.
template <bool Remainder = false, int KeyDim>
FOVEAL_DEVICE void store_squares(const tile::Accumulator<KeyDim>& state, const Squares& squares,
                                 std::int64_t record, int head, int first_row) {
  if (first_row / kSquareSide >= squares.rows) return;
  std::uint32_t* const words =
      squares.at(record, head, first_row / kSquareSide)->words + tile::lane_index();
#pragma unroll
  for (int step = 0; step < KeyDim / kSquareSide; ++step) {
    std::uint32_t fragment[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float left = state.values[8 * step + 2 * i];
      const float right = state.values[8 * step + 2 * i + 1];
      const std::uint32_t word = arch::pack<BFloat16>(left, right);
      fragment[i] = Remainder ? remainder_of(left, right, word) : word;
    }
    if (step < squares.columns) store_fragment(words + step * kSquareWords, fragment);
  }
}

// These two move a lane's 8 values of an accumulator.
FOVEAL_DEVICE void load_wide(float* values, const WideSquare& square, int lane) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto four = tile::load_vector<4>(square.halves[half][lane]);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[4 * half + i] = four.elements[i];
  }
}

FOVEAL_DEVICE void store_wide(WideSquare& square, const float* values, int lane) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* const four = values + 4 * half;
    tile::store_vector<4>(square.halves[half][lane], {{four[0], four[1], four[2], four[3]}});
  }
}

// A lane's address in a square in shared memory, for taking it as a plain right operand.
FOVEAL_DEVICE const void* lane_row(const Square& square, int lane) {
  return square.words + 4 * lane;
}

// A square in shared memory, transposed, as a left operand.
FOVEAL_DEVICE void load_transposed(std::uint32_t (&fragment)[4], const Square& square, int lane) {
  arch::load_transposed_matrices(fragment,
                                 lane_row(square, lane / 16 * 8 + (lane & 8) * 2 + lane % 8));
}

}  // namespace foveal::gpu::delta::chunked
