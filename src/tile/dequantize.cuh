// FP8 as an operand of fp16 products, and the gains that fit the other operand into fp16's range.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/dequantize.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"

namespace foveal::tile {

// Two pairs of fp16 numbers, from the bytes of `word` that the digits of Order name.
template <class T, std::uint32_t Order>
FOVEAL_DEVICE void dequantize(std::uint32_t word, std::uint32_t& low, std::uint32_t& high) {
  if constexpr (std::is_same_v<T, E5M2>) {
    // It is the upper byte of an fp16 number.
    low = arch::permute_bytes(word, 0, 0x0404 | (Order & 0xF) << 4 | (Order & 0xF0) << 8);
    high = arch::permute_bytes(word, 0, 0x0404 | (Order & 0xF00) >> 4 | (Order & 0xF000));
  } else {
    arch::dequantize_e4m3(Order == 0x3210 ? word : arch::permute_bytes(word, 0, Order), low, high);
  }
}

// The power of two that brings numbers up to `largest` to the top of fp16's range.
FOVEAL_DEVICE float gain_for(float largest) {
  const std::uint32_t exponent = std::max(arch::float_bits(largest) >> 23, 48U);
  return arch::float_from_bits((2 * 127 + 14 - exponent) << 23);
}

// Exactly, for a power of two.
FOVEAL_DEVICE float inverse_of(float gain) {
  return arch::float_from_bits((2 * 127 << 23) - arch::float_bits(gain));
}

}  // namespace foveal::tile
