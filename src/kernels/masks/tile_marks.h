#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/geometry.h"

namespace foveal::gpu {

// For each [batch, head, tile of queries] under a block pattern.
struct TileMarks {
  std::uint32_t* columns = nullptr;  // a bit for each that it chose; null without a pattern
  Span* busy = nullptr;              // from its first row that is not idle to its last
  int words = 0;
  int tiles = 0;
  Divisor column_tiles{};

  [[nodiscard]] constexpr std::int64_t index(int unit, int tile_idx) const {
    return std::int64_t{unit} * tiles + tile_idx;
  }

  [[nodiscard]] constexpr bool chose(std::int64_t index, int column) const {
    return (columns[index * words + column / 32] >> (column % 32) & 1) != 0;
  }
};

}  // namespace foveal::gpu
