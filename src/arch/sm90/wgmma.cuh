// Warpgroup matrix products: D (64 x N, fp32) = A (64 x 16) * B (16 x N), plus D if `accumulate`.
// T is Half or BFloat16; FP8 products are 32 deep. Operands in shared memory are named by the PTX
// manual's matrix descriptors.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/half.h"

namespace foveal::arch {

// Which of an operand's axes is contiguous in shared memory: the summed one, or the other.
enum class Major : std::uint8_t { k, mn };

// Precedes the first product that uses registers which ordinary instructions have touched.
FOVEAL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FOVEAL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once all but the latest `Pending` committed groups have finished.
template <int Pending>
FOVEAL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Stops the compiler from moving a register's reads and writes across a fence or a wait.
FOVEAL_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FOVEAL_DEVICE void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

namespace detail {

template <int N>
struct Wgmma;

// PTX names every accumulator register, so each width's lists extend those of the width before.
// clang-format off
#define FOVEAL_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                        "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FOVEAL_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FOVEAL_NAMES_32 FOVEAL_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FOVEAL_NAMES_48 FOVEAL_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FOVEAL_NAMES_64 FOVEAL_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FOVEAL_NAMES_80 FOVEAL_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FOVEAL_NAMES_96 FOVEAL_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FOVEAL_NAMES_112 FOVEAL_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FOVEAL_NAMES_128 FOVEAL_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FOVEAL_NAMES_144 FOVEAL_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FOVEAL_NAMES_160 FOVEAL_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FOVEAL_NAMES_176 FOVEAL_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FOVEAL_NAMES_192 FOVEAL_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FOVEAL_NAMES_208 FOVEAL_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FOVEAL_NAMES_224 FOVEAL_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FOVEAL_NAMES_240 FOVEAL_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FOVEAL_NAMES_256 FOVEAL_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define FOVEAL_OUTPUTS_16 FOVEAL_EIGHT(0)
#define FOVEAL_OUTPUTS_32 FOVEAL_OUTPUTS_16, FOVEAL_EIGHT(8)
#define FOVEAL_OUTPUTS_48 FOVEAL_OUTPUTS_32, FOVEAL_EIGHT(16)
#define FOVEAL_OUTPUTS_64 FOVEAL_OUTPUTS_48, FOVEAL_EIGHT(24)
#define FOVEAL_OUTPUTS_80 FOVEAL_OUTPUTS_64, FOVEAL_EIGHT(32)
#define FOVEAL_OUTPUTS_96 FOVEAL_OUTPUTS_80, FOVEAL_EIGHT(40)
#define FOVEAL_OUTPUTS_112 FOVEAL_OUTPUTS_96, FOVEAL_EIGHT(48)
#define FOVEAL_OUTPUTS_128 FOVEAL_OUTPUTS_112, FOVEAL_EIGHT(56)
#define FOVEAL_OUTPUTS_144 FOVEAL_OUTPUTS_128, FOVEAL_EIGHT(64)
#define FOVEAL_OUTPUTS_160 FOVEAL_OUTPUTS_144, FOVEAL_EIGHT(72)
#define FOVEAL_OUTPUTS_176 FOVEAL_OUTPUTS_160, FOVEAL_EIGHT(80)
#define FOVEAL_OUTPUTS_192 FOVEAL_OUTPUTS_176, FOVEAL_EIGHT(88)
#define FOVEAL_OUTPUTS_208 FOVEAL_OUTPUTS_192, FOVEAL_EIGHT(96)
#define FOVEAL_OUTPUTS_224 FOVEAL_OUTPUTS_208, FOVEAL_EIGHT(104)
#define FOVEAL_OUTPUTS_240 FOVEAL_OUTPUTS_224, FOVEAL_EIGHT(112)
#define FOVEAL_OUTPUTS_256 FOVEAL_OUTPUTS_240, FOVEAL_EIGHT(120)

// i0 to i6 are the numbers of the asm operands that follow the accumulator.
#define FOVEAL_WGMMA_HEAD(N, form, flag)                                                     \
  "{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0;\n"                                          \
  "wgmma.mma_async.sync.aligned.m64n" #N form " {" FOVEAL_NAMES_##N "}, "

#define FOVEAL_WGMMA_SHARED(N, type, i0, i1, i2, i3, i4)                                     \
  asm volatile(FOVEAL_WGMMA_HEAD(N, "k16.f32." type "." type, i0)                            \
               "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4 "; }"                          \
               : FOVEAL_OUTPUTS_##N                                                          \
               : "r"(accumulate), "l"(a), "l"(b), "n"(TransposeA), "n"(TransposeB))

#define FOVEAL_WGMMA_REGISTERS(N, type, i0, i1, i2, i3, i4, i5, i6)                          \
  asm volatile(FOVEAL_WGMMA_HEAD(N, "k16.f32." type "." type, i0)                            \
               "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6 "; }"    \
               : FOVEAL_OUTPUTS_##N                                                          \
               : "r"(accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),        \
                 "n"(TransposeB))

#define FOVEAL_WGMMA_FP8_SHARED(types, N, i0, i1, i2)                                        \
  asm volatile(FOVEAL_WGMMA_HEAD(N, "k32.f32." types, i0)                                    \
               "%" #i1 ", %" #i2 ", p, 1, 1; }"                                              \
               : FOVEAL_OUTPUTS_##N                                                          \
               : "r"(accumulate), "l"(a), "l"(b))

#define FOVEAL_WGMMA_FP8_REGISTERS(types, N, i0, i1, i2, i3, i4, i5)                         \
  asm volatile(FOVEAL_WGMMA_HEAD(N, "k32.f32." types, i0)                                    \
               "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1; }"              \
               : FOVEAL_OUTPUTS_##N                                                          \
               : "r"(accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

#define FOVEAL_WITH_FP8_TYPES(INSTRUCTION, ...)                                              \
  if constexpr (AIsE4M3 && BIsE4M3) INSTRUCTION("e4m3.e4m3", __VA_ARGS__);                   \
  else if constexpr (AIsE4M3) INSTRUCTION("e4m3.e5m2", __VA_ARGS__);                         \
  else if constexpr (BIsE4M3) INSTRUCTION("e5m2.e4m3", __VA_ARGS__);                         \
  else INSTRUCTION("e5m2.e5m2", __VA_ARGS__)

#define FOVEAL_WGMMA(N, i0, i1, i2, i3, i4, i5, i6)                                          \
  template <>                                                                                \
  struct Wgmma<N> {                                                                          \
    template <bool IsHalf, int TransposeA, int TransposeB>                                   \
    static FOVEAL_DEVICE void shared(float* d, std::uint64_t a, std::uint64_t b,             \
                                     int accumulate) {                                       \
      if constexpr (IsHalf) FOVEAL_WGMMA_SHARED(N, "f16", i0, i1, i2, i3, i4);               \
      else FOVEAL_WGMMA_SHARED(N, "bf16", i0, i1, i2, i3, i4);                               \
    }                                                                                        \
    template <bool IsHalf, int TransposeB>                                                   \
    static FOVEAL_DEVICE void registers(float* d, const std::uint32_t (&a)[4],               \
                                        std::uint64_t b, int accumulate) {                   \
      if constexpr (IsHalf) FOVEAL_WGMMA_REGISTERS(N, "f16", i0, i1, i2, i3, i4, i5, i6);    \
      else FOVEAL_WGMMA_REGISTERS(N, "bf16", i0, i1, i2, i3, i4, i5, i6);                    \
    }                                                                                        \
    template <bool AIsE4M3, bool BIsE4M3>                                                    \
    static FOVEAL_DEVICE void fp8(float* d, std::uint64_t a, std::uint64_t b,                \
                                  int accumulate) {                                          \
      FOVEAL_WITH_FP8_TYPES(FOVEAL_WGMMA_FP8_SHARED, N, i0, i1, i2);                         \
    }                                                                                        \
    template <bool AIsE4M3, bool BIsE4M3>                                                    \
    static FOVEAL_DEVICE void fp8(float* d, const std::uint32_t (&a)[4], std::uint64_t b,    \
                                  int accumulate) {                                          \
      FOVEAL_WITH_FP8_TYPES(FOVEAL_WGMMA_FP8_REGISTERS, N, i0, i1, i2, i3, i4, i5);          \
    }                                                                                        \
  };

FOVEAL_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FOVEAL_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FOVEAL_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FOVEAL_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FOVEAL_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FOVEAL_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FOVEAL_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FOVEAL_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FOVEAL_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FOVEAL_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FOVEAL_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FOVEAL_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FOVEAL_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
FOVEAL_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FOVEAL_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
FOVEAL_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace detail

// N is a multiple of 16 up to 256. `d` points to N / 2 registers: in lane l of warp w, d[i] is row
// 16 * w + l / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (l % 4) + i % 2.
template <class T, int N, Major AMajor, Major BMajor>
FOVEAL_DEVICE void wgmma(float* d, std::uint64_t a, std::uint64_t b, bool accumulate) {
  detail::Wgmma<N>::template shared<std::is_same_v<T, Half>, AMajor == Major::mn,
                                    BMajor == Major::mn>(d, a, b, accumulate);
}

// `a` is laid out as a 64 x 16 accumulator with neighbouring elements packed in pairs.
template <class T, int N, Major BMajor>
FOVEAL_DEVICE void wgmma(float* d, const std::uint32_t (&a)[4], std::uint64_t b, bool accumulate) {
  detail::Wgmma<N>::template registers<std::is_same_v<T, Half>, BMajor == Major::mn>(d, a, b,
                                                                                     accumulate);
}

// A and B are each E4M3 or E5M2, and both are K-major. The sums keep fewer bits than fp32 has.
template <class A, class B, int N>
FOVEAL_DEVICE void wgmma_fp8(float* d, std::uint64_t a, std::uint64_t b, bool accumulate) {
  detail::Wgmma<N>::template fp8<std::is_same_v<A, E4M3>, std::is_same_v<B, E4M3>>(d, a, b,
                                                                                   accumulate);
}

// In lane l of warp w, a[i] has row 16 * w + l / 4 + 8 * (i % 2), and the four columns from
// 16 * (i / 2) + 4 * (l % 4).
template <class A, class B, int N>
FOVEAL_DEVICE void wgmma_fp8(float* d, const std::uint32_t (&a)[4], std::uint64_t b,
                             bool accumulate) {
  detail::Wgmma<N>::template fp8<std::is_same_v<A, E4M3>, std::is_same_v<B, E4M3>>(d, a, b,
                                                                                   accumulate);
}

}  // namespace foveal::arch
