// Number formats, and the special-function unit's approximations.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/fp8_bits.h"
#include "arch/sm80/thread.cuh"
#include "core/half.h"

namespace foveal::arch {

// These four flush subnormal numbers to zero.
FOVEAL_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float reciprocal_sqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Its relative error is at most 2^-11.
FOVEAL_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// A product that the compiler will not fuse into a later addition.
FOVEAL_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

FOVEAL_DEVICE float abs(float x) { return fabsf(x); }

// If one argument is NaN, the other.
FOVEAL_DEVICE float max(float a, float b) { return fmaxf(a, b); }

FOVEAL_DEVICE std::uint32_t float_bits(float x) { return __float_as_uint(x); }
FOVEAL_DEVICE float float_from_bits(std::uint32_t bits) { return __uint_as_float(bits); }

// Rounds two numbers to the nearest Half or BFloat16. `low` is first in memory.
template <class T>
FOVEAL_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Rounds four numbers to the nearest E4M3 or E5M2. `a` is first in memory. Too large a number, or
// an infinity, gives the largest of its sign, and NaN gives 0x7F.
template <class T>
FOVEAL_DEVICE std::uint32_t pack(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t word;
  // With the halves joined in the same statement, ptxas has the second conversion join them.
#define FOVEAL_PACK(type)          \
  asm("{ .reg .b16 low, high;\n"   \
      "cvt.rn.satfinite." type     \
      ".f32 low, %2, %1;\n"        \
      "cvt.rn.satfinite." type     \
      ".f32 high, %4, %3;\n"       \
      "mov.b32 %0, {low, high}; }" \
      : "=r"(word)                 \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (std::is_same_v<T, E4M3>) {
    FOVEAL_PACK("e4m3x2");
  } else {
    static_assert(std::is_same_v<T, E5M2>);
    FOVEAL_PACK("e5m2x2");
  }
#undef FOVEAL_PACK
  return word;
#else
  return nearest_fp8_bits<T>(a) | nearest_fp8_bits<T>(b) << 8 | nearest_fp8_bits<T>(c) << 16 |
         nearest_fp8_bits<T>(d) << 24;
#endif
}

// Two E4M3 or E5M2 numbers as two Half, exactly.
template <class T>
FOVEAL_DEVICE std::uint32_t to_halves(std::uint16_t pair) {
  std::uint32_t halves;
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, E4M3>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    static_assert(std::is_same_v<T, E5M2>);
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  }
#else
  halves = __byte_perm(pair, 0, 0x1404);  // an E5M2 is the high byte of a Half
  if constexpr (std::is_same_v<T, E4M3>) {
    constexpr std::uint32_t kPairOf256 = 0x5C005C00;
    asm("mul.rn.f16x2 %0, %1, %2;"
        : "=r"(halves)
        : "r"(shrunk_halves_of_e4m3(halves)), "r"(kPairOf256));
  }
#endif
  return halves;
}

// The rounded products of two pairs of T, which is Half or BFloat16.
template <class T>
FOVEAL_DEVICE std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {  // sm_80 has no plain product of these, and adding -0 changes nothing
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000U));
  }
  return pair;
}

// The larger of each of two pairs of Half. Unlike `max`, it keeps a NaN.
FOVEAL_DEVICE std::uint32_t max_halves(std::uint32_t a, std::uint32_t b) {
  std::uint32_t pair;
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

FOVEAL_DEVICE float to_float(float x) { return x; }
FOVEAL_DEVICE float to_float(BFloat16 x) { return __uint_as_float(std::uint32_t{x.bits} << 16); }

FOVEAL_DEVICE float to_float(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

FOVEAL_DEVICE float to_float(E4M3 x) {
  return to_float(Half{static_cast<std::uint16_t>(to_halves<E4M3>(x.bits))});
}

FOVEAL_DEVICE float to_float(E5M2 x) {
  return to_float(Half{static_cast<std::uint16_t>(x.bits << 8)});
}

// The index of the lowest bit that is set. `bits` is not 0.
FOVEAL_DEVICE int lowest_bit(std::uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

FOVEAL_DEVICE int count_bits(std::uint32_t bits) { return __popc(bits); }

// Byte i of the result is the byte of (high:low) that digit i of `selector` names, from 0 to 7.
FOVEAL_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                          std::uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// The bits of `set` where `mask` has ones, and of `clear` elsewhere. With a constant mask the
// compiler would spend two instructions.
FOVEAL_DEVICE std::uint32_t choose_bits(std::uint32_t mask, std::uint32_t set,
                                        std::uint32_t clear) {
  std::uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(set), "r"(clear));
  return bits;
}

// Unlike <<, it gives 0 for a shift of 32 or more.
FOVEAL_DEVICE std::uint32_t shift_left(std::uint32_t bits, std::uint32_t shift) {
  return __funnelshift_lc(0, bits, shift);
}

// The low word of (high:low) >> shift, for a shift of 0 to 32. Larger shifts count as 32.
FOVEAL_DEVICE std::uint32_t funnel_shift_right(std::uint32_t low, std::uint32_t high,
                                               std::uint32_t shift) {
  return __funnelshift_rc(low, high, shift);
}

}  // namespace foveal::arch
