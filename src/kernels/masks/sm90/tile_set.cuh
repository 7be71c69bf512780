// What the kernels that make lists of meetings share.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/masks/tile_meetings.h"
#include "tile/warp.cuh"

namespace foveal::gpu {

// Counts one more meeting in a tile's column, and returns the number before it.
FOVEAL_DEVICE int add_to_column(const TileMeetings& meetings, int unit, int key_tile) {
  auto* const count = reinterpret_cast<std::uint32_t*>(&meetings.column_of(unit, key_tile).count);
  return static_cast<int>(arch::atomic_add(count, 1));
}

// A set of tiles in shared memory, which sorts them and drops repeats.
struct TileSet {
  struct Word {
    std::uint32_t bits;
    int before;  // the members in earlier words
  };

  Word* words;
  int word_count;

  static constexpr int words_for(int tiles) { return ceil_div(tiles, 32); }

  // All of the block's `threads` call it.
  FOVEAL_DEVICE void clear(int threads) const {
    for (int i = arch::thread_index(); i < word_count; i += threads) words[i].bits = 0;
  }

  FOVEAL_DEVICE void add(int tile_idx) const {
    arch::atomic_or(&words[tile_idx / 32].bits, 1U << tile_idx % 32);
  }

  [[nodiscard]] FOVEAL_DEVICE bool has(int tile_idx) const {
    return (words[tile_idx / 32].bits >> tile_idx % 32 & 1) != 0;
  }

  // One warp calls it, before any call of `rank`.
  [[nodiscard]] FOVEAL_DEVICE int count() const {
    int total = 0;
    for (int first = 0; first < word_count; first += tile::kWarpThreads) {
      const int i = first + tile::lane_index();
      const int own = i < word_count ? arch::count_bits(words[i].bits) : 0;
      const int through = total + tile::running_sum(own);
      if (i < word_count) words[i].before = through - own;
      total = arch::shuffle(through, tile::kWarpThreads - 1);
    }
    return total;
  }

  [[nodiscard]] FOVEAL_DEVICE int rank(int tile_idx) const {
    const Word word = words[tile_idx / 32];
    return word.before + arch::count_bits(word.bits & ((1U << tile_idx % 32) - 1));
  }
};

}  // namespace foveal::gpu
