// Masks, applied to a tile of logits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/key_bits.h"

namespace foveal::tile {

// Bit i is set for first + 8 * i >= limit.
FOVEAL_DEVICE std::uint32_t every_eighth_from(int first, int limit) {
  return arch::shift_left(~0U, std::max(limit + (7 - first), 0) >> 3);
}

// Bit i is the row's bit for key first + 8 * i. `first` is at least -kSpanKeys.
FOVEAL_DEVICE std::uint32_t every_eighth_bit(const std::uint32_t* row, int first) {
  const auto place = static_cast<unsigned>(first + kSpanKeys);
  const std::uint32_t* const word = row + (place / kSpanKeys * kSpanWords + place % kSpanWords);
  return arch::funnel_shift_right(word[0], word[kSpanWords], place % kSpanKeys / kSpanWords);
}

// Which of a thread's columns one row sees: a bit for each group of 8, on either side of the pair.
struct VisibleColumns {
  std::uint32_t sides[2];

  // The tile's columns from `begin` up to `end`.
  FOVEAL_DEVICE static VisibleColumns between(int begin, int end) {
    const auto side = [&](int first) {
      return every_eighth_from(first, begin) & ~every_eighth_from(first, end);
    };
    return {{side(fragment_column()), side(fragment_column() + 1)}};
  }

  FOVEAL_DEVICE void intersect(const std::uint32_t* key_bits, int first_key) {
    sides[0] &= every_eighth_bit(key_bits, first_key + fragment_column());
    sides[1] &= every_eighth_bit(key_bits, first_key + fragment_column() + 1);
  }

  [[nodiscard]] FOVEAL_DEVICE bool has(int group, int side) const {
    return (sides[side] & (1U << group)) != 0;
  }
};

// Selects instead of adding, so that a NaN in a hidden key goes no further.
template <int Columns>
FOVEAL_DEVICE void hide(Accumulator<Columns>& logits, int row, const VisibleColumns& visible) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int group = 0; group < Accumulator<Columns>::kGroups; ++group) {
      if (!visible.has(group, side)) logits.at(row, group, side) = -kInfinity;
    }
  }
}

struct VisibleRows {
  VisibleColumns rows[kThreadRows];
};

template <int Columns>
FOVEAL_DEVICE void hide(Accumulator<Columns>& logits, const VisibleRows& visible) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) hide(logits, row, visible.rows[row]);
}

// Minus infinity.
template <class T>
FOVEAL_DEVICE T hidden_bias() {
  if constexpr (std::is_same_v<T, float>) {
    return -kInfinity;
  } else {
    return {std::is_same_v<T, Half> ? std::uint16_t{0xFC00} : std::uint16_t{0xFF80}};
  }
}

}  // namespace foveal::tile
