// Mirrors src/arch/sm80/warp_sum.cuh.
#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

inline int sum_over_warp(int value) {
  auto sum = static_cast<unsigned>(value);
  for (int lanes = 1; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
  return static_cast<int>(sum);
}

}  // namespace foveal::arch
