// Dropout on a warp's tile of weights; core/dropout.h has the rule. Rows may be queries and columns
// keys, or the other way round. A weight costs a multiplication, a comparison and a selection, and
// each of the thread's columns three more instructions.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/dropout.h"
#include "tile/fragments.cuh"

namespace foveal::tile {

// The words of this thread's two rows, which it finds once for an item.
struct RowWords {
  std::uint32_t rows[kThreadRows];

  // If the warp's rows are adjacent tokens from `first`.
  FOVEAL_DEVICE static RowWords from(DropoutWords words, int first) {
    const DropoutWords own = words.from(first + fragment_row(0));
    return {{own[0], own[8]}};
  }
};

// Which of this thread's weights in one tile are kept.
class KeptWeights {
 public:
  // The columns are adjacent tokens from `first_column`, which may have any alignment.
  FOVEAL_DEVICE KeptWeights(const Dropout& dropout, const RowWords& words, DropoutWords columns,
                            int first_column)
      : dropout_(dropout),
        words_(words),
        columns_(columns.from(first_column + fragment_column())) {}

  [[nodiscard]] FOVEAL_DEVICE bool has(int row, int group, int side) const {
    return dropout_.keeps(words_.rows[row], columns_[8 * group + side]);
  }

  // `index` is that of one of an Accumulator's values.
  [[nodiscard]] FOVEAL_DEVICE bool has(int index) const {
    return has(index / 2 % 2, index / 4, index % 2);
  }

  // Zeroes the others in one step of an operand of 16-bit weights, after they have been summed.
  // The gain is left to the output.
  FOVEAL_DEVICE void drop(std::uint32_t (&words)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!has(i % 2, 2 * step + i / 2, 0)) words[i] &= 0xFFFF0000U;
      if (!has(i % 2, 2 * step + i / 2, 1)) words[i] &= 0x0000FFFFU;
    }
  }

  template <class T, int Columns>
  FOVEAL_DEVICE void drop(Operand<T, Columns>& weights) const {
    static_assert(sizeof(T) == 2);
#pragma unroll
    for (int step = 0; step < Operand<T, Columns>::kSteps; ++step) drop(weights.steps[step], step);
  }

  template <int Columns>
  FOVEAL_DEVICE void drop_with_gain(Accumulator<Columns>& numbers) const {
#pragma unroll
    for (int i = 0; i < Accumulator<Columns>::kValues; ++i) {
      numbers.values[i] = has(i) ? numbers.values[i] * dropout_.gain : 0;
    }
  }

  // For the backward pass: turns d_out . v into dS, and then drops the weight. The gain of d_v is
  // left to its store.
  FOVEAL_DEVICE void differentiate(int index, float& weight, float& d_weight, float delta) const {
    const float kept = has(index) ? weight : 0;
    d_weight = kept * dropout_.gain * d_weight - weight * delta;
    weight = kept;
  }

 private:
  Dropout dropout_;
  RowWords words_;
  DropoutWords columns_;
};

}  // namespace foveal::tile
