#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::gpu::paged {

// The lowest `count` bits, for any count.
FOVEAL_DEVICE std::uint32_t bits_below(int count) {
  return ~arch::shift_left(~0U, std::max(count, 0));
}

}  // namespace foveal::gpu::paged
