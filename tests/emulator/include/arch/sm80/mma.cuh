// Mirrors src/arch/sm80/mma.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/half.h"

namespace foveal::emulator {

void mma(bool is_half, float* d, const std::uint32_t (&a)[4], std::uint32_t b_low,
         std::uint32_t b_high);

}  // namespace foveal::emulator

namespace foveal::arch {

template <class T>
void mma(float* d, const std::uint32_t (&a)[4], std::uint32_t b_low, std::uint32_t b_high) {
  emulator::mma(std::is_same_v<T, Half>, d, a, b_low, b_high);
}

template <class T>
void mma_k8(float* d, std::uint32_t a_top, std::uint32_t a_bottom, std::uint32_t b) {
  mma<T>(d, {a_top, a_bottom, 0, 0}, b, 0);
}

}  // namespace foveal::arch
