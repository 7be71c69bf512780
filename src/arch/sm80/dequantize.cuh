#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"

namespace foveal::arch {

// Four E4M3 numbers as two pairs of Half, exactly. Split in this statement, the upper pair needs no
// shift, which two calls of `to_halves` would.
FOVEAL_DEVICE void dequantize_e4m3(std::uint32_t word, std::uint32_t& low, std::uint32_t& high) {
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(low), "=r"(high)
      : "r"(word));
#else
  low = to_halves<E4M3>(static_cast<std::uint16_t>(word));
  high = to_halves<E4M3>(static_cast<std::uint16_t>(word >> 16));
#endif
}

}  // namespace foveal::arch
