// What one block of keys gives one query row. These results go to memory and back, and that traffic
// bounds the whole call, so they are 16-bit integers, with a step for each row. Fewer bits would
// lose the small channels beside an outlier.
#pragma once

#include <cstdint>

namespace foveal::gpu::paged::listed {

inline constexpr int kSmallHead = 64;
inline constexpr int kLargeHead = 128;

inline constexpr int kGroupRows = 8;

struct alignas(8) PartialScale {
  float level;  // log2 of the sum of the block's weights
  float step;   // turns the row's integers into its normalised output
};

constexpr int partial_row_bytes(int head_dim) {
  return head_dim * int{sizeof(std::int16_t)} + int{sizeof(PartialScale)};
}

}  // namespace foveal::gpu::paged::listed
