#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::gpu {

// The bits from `begin` up to `end`, either of which may lie outside the word.
FOVEAL_DEVICE std::uint32_t bits_between(int begin, int end) {
  return arch::shift_left(~0U, std::max(begin, 0)) & ~arch::shift_left(~0U, std::max(end, 0));
}

}  // namespace foveal::gpu
