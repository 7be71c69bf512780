// Moves a warp's 16 rows between global memory and fragments, 16 bytes at a time.
//
// In a fragment, each of a row's four lanes has one word of every chunk. Accessing those words
// touches eight lines for 128 bytes, so here a lane accesses whole chunks and trades their words.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

using Chunk = Vector<std::uint32_t, kRowLanes>;

// Word i of a row's lane j becomes word j of its lane i. The whole warp calls it.
FOVEAL_DEVICE Chunk transposed(Chunk chunk) {
#pragma unroll
  for (int bit = 1; bit < kRowLanes; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < kRowLanes; ++i) {
      if ((i & bit) != 0) continue;
      std::uint32_t& low = chunk.elements[i];
      std::uint32_t& high = chunk.elements[i | bit];
      const std::uint32_t received = arch::shuffle_xor(upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
  return chunk;
}

// Rows on their way to an operand. Nothing waits for the loads until `to_operand`.
template <class T, int Columns>
class RowChunks {
 public:
  // Loads one of this thread's rows, with zeros from column `width`.
  FOVEAL_DEVICE void load(int row, const T* source, int width) {
    const int own = lane_index() % kRowLanes;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int chunk = run * kRowLanes + own;
      chunks_[row][run] =
          chunk * kChunkElements < width ? reinterpret_cast<const Chunk*>(source)[chunk] : Chunk{};
    }
  }

  FOVEAL_DEVICE void to_operand(Operand<T, Columns>& operand) const {
#pragma unroll
    for (int i = 0; i < kThreadRows * kRuns; ++i) {
      const int row = i / kRuns;
      const Chunk words = transposed(chunks_[row][i % kRuns]);
#pragma unroll
      for (int word = 0; word < kRowLanes; ++word) {
        const int chunk = i % kRuns * kRowLanes + word;
        operand.steps[chunk / 2][2 * (chunk % 2) + row] = words.elements[word];
      }
    }
  }

 private:
  static constexpr int kChunkElements = sizeof(Chunk) / sizeof(T);
  static constexpr int kRuns = Columns / kChunkElements / kRowLanes;

  Chunk chunks_[kThreadRows][kRuns]{};
};

// Rounds one of this thread's rows to 16 bits, and stores it up to column `width`, a multiple of 8.
// The whole warp calls it.
template <class T, int Columns>
FOVEAL_DEVICE void store_chunks(T* target, int width, const Accumulator<Columns>& values, int row) {
  static_assert(sizeof(T) == 2);
  const int own = lane_index() % kRowLanes;
#pragma unroll
  for (int group = 0; group < Accumulator<Columns>::kGroups; group += kRowLanes) {
    Chunk words;
#pragma unroll
    for (int i = 0; i < kRowLanes; ++i) {
      words.elements[i] = arch::pack<T>(values.at(row, group + i, 0), values.at(row, group + i, 1));
    }
    const Chunk chunk = transposed(words);
    if (8 * (group + own) < width) reinterpret_cast<Chunk*>(target)[group + own] = chunk;
  }
}

}  // namespace foveal::tile
