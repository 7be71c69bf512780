#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/geometry.h"

namespace foveal::gpu {

// The bits from `begin` up to `end`, either of which may lie outside the word.
FOVEAL_DEVICE std::uint32_t bits_between(int begin, int end) {
  return arch::shift_left(~0U, std::max(begin, 0)) & ~arch::shift_left(~0U, std::max(end, 0));
}

// Of the 64 tokens from `first`.
FOVEAL_DEVICE std::uint64_t bits_in_tile(Span tokens, int first) {
  return bits_between(tokens.begin - first, tokens.end - first) |
         std::uint64_t{bits_between(tokens.begin - first - 32, tokens.end - first - 32)} << 32;
}

// Each byte becomes 1 unless it is 0.
FOVEAL_DEVICE std::uint32_t bytes_to_ones(std::uint32_t bytes) {
  return (((bytes & 0x7F7F7F7FU) + 0x7F7F7F7FU) | bytes) >> 7 & 0x01010101U;
}

}  // namespace foveal::gpu
