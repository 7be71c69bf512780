// What one block of keys gives one query row. These results go to memory and back, and that traffic
// bounds the whole call, so they are small: fixed-point numbers, with a step for each row.
#pragma once

#include <cstdint>

#include "foveal/tensor.h"

namespace foveal::gpu::paged::listed {

inline constexpr int kSmallHead = 64;
inline constexpr int kLargeHead = 128;

// 12 or 16. With 12, a row's error is at worst that of rounding it to bf16, and a Gaussian row's
// is a quarter of that. It falls evenly on large and small channels.
inline constexpr int kBFloat16PartialBits = 12;

// With a small head, 12 bits would not fill whole chunks.
constexpr int partial_bits(DType dtype, int head_dim) {
  return dtype == DType::bfloat16 && head_dim == kLargeHead ? kBFloat16PartialBits : 16;
}

inline constexpr int kGroupRows = 8;

struct alignas(8) PartialScale {
  float level;  // log2 of the sum of the block's weights
  float step;   // turns the row's integers into its normalised output
};

constexpr int partial_row_bytes(int head_dim, int bits) {
  return head_dim * bits / 8 + static_cast<int>(sizeof(PartialScale));
}

}  // namespace foveal::gpu::paged::listed
