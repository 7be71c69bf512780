#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::gpu::video {

// The largest power of two that is at most `x`, a positive normal number.
FOVEAL_DEVICE float power_of_two_in(float x) {
  return arch::float_from_bits(arch::float_bits(x) & 0x7F800000U);
}

}  // namespace foveal::gpu::video
