// Mirrors src/arch/sm80/min_magnitudes.cuh.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Without their signs, numbers are in the order of their bits, and NaN comes last.
inline std::uint32_t min_magnitudes(std::uint32_t a, std::uint32_t b) {
  return std::min(a & 0x7FFFU, b & 0x7FFFU) | std::min(a & 0x7FFF0000U, b & 0x7FFF0000U);
}

}  // namespace foveal::arch
