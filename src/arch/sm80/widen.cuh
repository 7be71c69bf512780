#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Four E4M3 numbers as two pairs of Half, exactly. It needs compute capability 8.9. Split in this
// statement, the upper pair needs no shift, which two calls of `to_halves` would.
FOVEAL_DEVICE void widen_e4m3(std::uint32_t word, std::uint32_t& low, std::uint32_t& high) {
  asm("{ .reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(low), "=r"(high)
      : "r"(word));
}

}  // namespace foveal::arch
