#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// Stores the first `count` columns of one of a thread's rows, in 16 bits and straight from its
// registers. `pair(group)` gives its word of each 8 columns. Neighbouring lanes swap a word, so
// that the row's four lanes fill a whole sector. A whole warp calls it.
template <int Columns, class Pair>
FOVEAL_DEVICE void store_narrow_row(std::uint16_t* row, int count, const Pair& pair) {
  const bool odd = lane_index() % 2 != 0;
  const int first = fragment_column() + (odd ? 6 : 0);
  auto* const words = reinterpret_cast<std::uint32_t*>(row + first);
#pragma unroll
  for (int step = 0; step < Columns / 16; ++step) {
    const std::uint32_t low = pair(2 * step);
    const std::uint32_t high = pair(2 * step + 1);
    const std::uint32_t other = arch::shuffle_xor(odd ? low : high, 1);
    if (16 * step < count - first)
      store_vector<2>(words + 8 * step, {{odd ? other : low, odd ? high : other}});
  }
}

}  // namespace foveal::tile
