#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// The smaller magnitude of each of two pairs of Half, in one instruction. If one is NaN, the other.
FOVEAL_DEVICE std::uint32_t min_magnitudes(std::uint32_t a, std::uint32_t b) {
  std::uint32_t pair;
  asm("{ .reg .b32 a, b;\n"
      "abs.f16x2 a, %1;\n"
      "abs.f16x2 b, %2;\n"
      "min.f16x2 %0, a, b; }"
      : "=r"(pair)
      : "r"(a), "r"(b));
  return pair;
}

}  // namespace foveal::arch
