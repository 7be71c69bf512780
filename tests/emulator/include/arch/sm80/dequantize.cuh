// Mirrors src/arch/sm80/dequantize.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "core/half.h"

namespace foveal::arch {

inline void dequantize_e4m3(std::uint32_t word, std::uint32_t& low, std::uint32_t& high) {
  low = to_halves<E4M3>(static_cast<std::uint16_t>(word));
  high = to_halves<E4M3>(static_cast<std::uint16_t>(word >> 16));
}

}  // namespace foveal::arch
