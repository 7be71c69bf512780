// Mirrors src/arch/sm80/math.cuh. The approximations are as exact as the C library's functions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "foveal/tensor.h"

namespace foveal::emulator {

std::uint32_t pack_halves(float low, float high);
std::uint32_t pack_bfloat16s(float low, float high);
std::uint32_t round_to_fp8(DType dtype, float x);

}  // namespace foveal::emulator

namespace foveal::arch {

float exp2(float x);
float log2(float x);
float reciprocal(float x);
float reciprocal_sqrt(float x);
float tanh(float x);

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float rounded_product(float a, float b) {
  float product = a * b;
  asm("" : "+x"(product));  // hides where it came from, so that it cannot be fused
  return product;
}

inline float abs(float x) { return __builtin_fabsf(x); }

inline float max(float a, float b) {
  if (__builtin_isnan(b) != 0) return a;
  return a > b ? a : b;
}

inline std::uint32_t float_bits(float x) { return __builtin_bit_cast(std::uint32_t, x); }
inline float float_from_bits(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

template <class T>
std::uint32_t pack(float low, float high) {
  return std::is_same_v<T, Half> ? emulator::pack_halves(low, high)
                                 : emulator::pack_bfloat16s(low, high);
}

inline float to_float(float x) { return x; }
inline float to_float(BFloat16 x) { return float_from_bits(std::uint32_t{x.bits} << 16); }
float to_float(Half x);
float to_float(E4M3 x);
float to_float(E5M2 x);

template <class T>
std::uint32_t pack(float a, float b, float c, float d) {
  static_assert(is_fp8(T::kDType));
  const auto byte = [](float x) { return emulator::round_to_fp8(T::kDType, x); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

template <class T>
std::uint32_t to_halves(std::uint16_t pair) {
  static_assert(is_fp8(T::kDType));
  return pack<Half>(to_float(T{static_cast<std::uint8_t>(pair)}),
                    to_float(T{static_cast<std::uint8_t>(pair >> 8)}));
}

template <class T>
std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  const auto product = [&](int shift) {
    return to_float(T{static_cast<std::uint16_t>(a >> shift)}) *
           to_float(T{static_cast<std::uint16_t>(b >> shift)});
  };
  return pack<T>(product(0), product(16));
}

inline std::uint32_t max_halves(std::uint32_t a, std::uint32_t b) {
  const auto larger = [&](int shift) {
    const float x = to_float(Half{static_cast<std::uint16_t>(a >> shift)});
    const float y = to_float(Half{static_cast<std::uint16_t>(b >> shift)});
    return __builtin_isnan(x) != 0 || x > y ? x : y;
  };
  return pack<Half>(larger(0), larger(16));
}

inline int lowest_bit(std::uint32_t bits) { return __builtin_ffs(static_cast<int>(bits)) - 1; }

inline int count_bits(std::uint32_t bits) { return __builtin_popcount(bits); }

inline std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<std::uint32_t>(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline std::uint32_t choose_bits(std::uint32_t mask, std::uint32_t set, std::uint32_t clear) {
  return (mask & set) | (~mask & clear);
}

inline std::uint32_t shift_left(std::uint32_t bits, std::uint32_t shift) {
  return shift < 32 ? bits << shift : 0;
}

inline std::uint32_t funnel_shift_right(std::uint32_t low, std::uint32_t high,
                                        std::uint32_t shift) {
  return static_cast<std::uint32_t>((std::uint64_t{high} << 32 | low) >> (shift < 32 ? shift : 32));
}

}  // namespace foveal::arch
