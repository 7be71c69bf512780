// Mirrors src/arch/sm80/reduce.cuh.
#pragma once

namespace foveal::arch {

inline void add_float(float* destination, float addend) { *destination += addend; }

}  // namespace foveal::arch
