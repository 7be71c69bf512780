// What one block of keys gives one query row. These results go to memory and back, and that traffic
// bounds the whole call, so they are fp16, with a scale for each row. That serves channels down to
// 2^-30 of the row's largest. Only bf16 inputs can differ by more, and such a row is kept in bf16.
#pragma once

#include <cstdint>

namespace foveal::gpu::paged::topk_prefill {

inline constexpr int kSmallHead = 64;
inline constexpr int kLargeHead = 128;

inline constexpr int kGroupRows = 8;

struct alignas(8) PartialScale {
  float level;   // log2 of the sum of the block's weights
  float factor;  // turns the row's numbers into its normalised output; negated if they are bf16
};

constexpr int partial_row_bytes(int head_dim) {
  return head_dim * int{sizeof(std::uint16_t)} + int{sizeof(PartialScale)};
}

}  // namespace foveal::gpu::paged::topk_prefill
