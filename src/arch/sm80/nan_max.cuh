#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Unlike `max`, it gives NaN if either argument is.
FOVEAL_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

}  // namespace foveal::arch
