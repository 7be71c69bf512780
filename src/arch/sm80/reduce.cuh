#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Adds to a number in global memory, atomically and without waiting. Subnormal numbers count as 0.
FOVEAL_DEVICE void add_float(float* destination, float addend) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(destination), "f"(addend));
}

}  // namespace foveal::arch
