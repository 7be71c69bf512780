// Mirrors src/arch/sm80/nan_max.cuh.
#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

inline float max_or_nan(float a, float b) { return __builtin_isnan(a) != 0 || a > b ? a : b; }

}  // namespace foveal::arch
