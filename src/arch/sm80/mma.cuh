#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/half.h"

namespace foveal::arch {

// A warp's product D (16 x 8, fp32) += A (16 x 16) * B (16 x 8). T is Half or BFloat16. `d` points
// to 4 registers; it and `a` are laid out as for wgmma. In lane l, b_low has rows 2 * (l % 4) and
// the next of column l / 4, and b_high the rows 8 further on.
template <class T>
FOVEAL_DEVICE void mma(float* d, const std::uint32_t (&a)[4], std::uint32_t b_low,
                       std::uint32_t b_high) {
#define FOVEAL_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (std::is_same_v<T, Half>) {
    FOVEAL_MMA("f16");
  } else {
    FOVEAL_MMA("bf16");
  }
#undef FOVEAL_MMA
}

// The same with A of 16 x 8, as its rows 0 to 7 and 8 to 15, and B of 8 x 8.
template <class T>
FOVEAL_DEVICE void mma_k8(float* d, std::uint32_t a_top, std::uint32_t a_bottom, std::uint32_t b) {
#define FOVEAL_MMA(type)                                         \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])           \
      : "r"(a_top), "r"(a_bottom), "r"(b))
  if constexpr (std::is_same_v<T, Half>) {
    FOVEAL_MMA("f16");
  } else {
    FOVEAL_MMA("bf16");
  }
#undef FOVEAL_MMA
}

}  // namespace foveal::arch
