// An item's rows of coarse scores, in the inputs' type.
//
// Of each 16 keys, word 2 * t + j holds keys 8 * j + 2 * t and the next, so that a thread moves its
// part of a fragment's row at once.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::video {

// To choose among a row's keys, 8 lanes each take 32 of them: a span.
inline constexpr int kSelectLanes = 8;
inline constexpr int kLaneKeys = 32;
inline constexpr int kSpanKeys = kSelectLanes * kLaneKeys;
inline constexpr int kSpanWords = kSpanKeys / 2;

struct ScoreRows {
  using StepWords = tile::Vector<std::uint32_t, 2>;

  std::uint32_t* words;
  int row_words;

  // Neighbouring rows start 8 banks apart.
  static constexpr int row_words_for(int keys) {
    return ceil_div(keys, kSpanKeys) * kSpanWords + 8;
  }

  // Chunks of 4 words are permuted, so that lanes reading 32 keys each meet in no bank.
  static constexpr int chunk_offset(int chunk) { return 4 * (chunk ^ (chunk >> 3 & 3)); }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t* row(int row_idx) const {
    return words + row_idx * row_words;
  }

  // This thread's scores among the 16 keys of `step`, in the i-th of its rows, which are 8 apart.
  [[nodiscard]] FOVEAL_DEVICE StepWords& of_step(int i, int step) const {
    const int word = tile::fragment_column();
    return *reinterpret_cast<StepWords*>(row(tile::fragment_row(i)) +
                                         (chunk_offset(2 * step + (word >> 2)) + (word & 3)));
  }
};

}  // namespace foveal::gpu::video
