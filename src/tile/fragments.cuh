// A warp's 16 rows of a matrix, in registers, as the tensor cores lay them out.
// A thread holds two rows, 8 apart, and in each a pair of columns from every 8.
// Index them only in unrolled loops: a run-time index sends the array to local memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "tile/warp.cuh"

namespace foveal::tile {

inline constexpr int kThreadRows = 2;
inline constexpr int kRowLanes = 4;  // neighbouring lanes that share a row

// The warp's row for this thread's row 0 or 1.
FOVEAL_DEVICE int fragment_row(int row) { return lane_index() / kRowLanes + 8 * row; }

// This thread's first column within each group of 8.
FOVEAL_DEVICE int fragment_column() { return 2 * (lane_index() % kRowLanes); }

template <int Columns>
struct Accumulator {
  static constexpr int kGroups = Columns / 8;
  static constexpr int kValues = Columns / 2;

  float values[kValues];

  // Column 8 * group + fragment_column() + side.
  FOVEAL_DEVICE float& at(int row, int group, int side) {
    return values[4 * group + 2 * row + side];
  }

  [[nodiscard]] FOVEAL_DEVICE float at(int row, int group, int side) const {
    return values[4 * group + 2 * row + side];
  }

  // Over the whole row, in each of its lanes.
  [[nodiscard]] FOVEAL_DEVICE float row_max(int row) const {
    float left = at(row, 0, 0);
    float right = at(row, 0, 1);
#pragma unroll
    for (int group = 1; group < kGroups; ++group) {
      left = arch::max(left, at(row, group, 0));
      right = arch::max(right, at(row, group, 1));
    }
    return max_over_lanes<kRowLanes>(arch::max(left, right));
  }

  template <class Function>
  FOVEAL_DEVICE void update_row(int row, const Function& function) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) at(row, i / 2, i % 2) = function(at(row, i / 2, i % 2));
  }

  template <class Function>
  FOVEAL_DEVICE void update(const Function& function) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = function(values[i]);
  }

  // Multiplies this thread's four columns among the 16 from 16 * step.
  FOVEAL_DEVICE void scale_columns(int step, const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[8 * step + i] *= factors[i / 4 * 2 + i % 2];
  }

  FOVEAL_DEVICE void scale_rows(const float (&factors)[kThreadRows]) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= factors[i / 2 % 2];
  }
};

// One of the two elements that `arch::pack` put in a word.
template <class T>
FOVEAL_DEVICE float unpack(std::uint32_t pair, int side) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return arch::float_from_bits(side == 0 ? pair << 16 : pair & 0xFFFF0000U);
  } else {
    return arch::to_float(T{static_cast<std::uint16_t>(pair >> (16 * side))});
  }
}

// Four words of From, rounded to To.
template <class From, class To>
FOVEAL_DEVICE void convert(std::uint32_t (&words)[4]) {
  if constexpr (!std::is_same_v<From, To>) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = arch::pack<To>(unpack<From>(words[i], 0), unpack<From>(words[i], 1));
  }
}

// What softmax weights are rounded to, under inputs of type T.
template <class T>
using Weight = std::conditional_t<sizeof(T) == 1, E4M3, T>;

// The left operand of a product, in steps of 32 bytes. The functions are for 16-bit elements.
template <class T, int Columns>
struct Operand {
  static constexpr int kStepColumns = 32 / sizeof(T);
  static constexpr int kSteps = Columns / kStepColumns;

  std::uint32_t steps[kSteps][4];

  FOVEAL_DEVICE void set(int row, int group, float left, float right) {
    steps[group / 2][2 * (group % 2) + row] = arch::pack<T>(left, right);
  }

  [[nodiscard]] FOVEAL_DEVICE float at(int row, int group, int side) const {
    return unpack<T>(steps[group / 2][2 * (group % 2) + row], side);
  }

  FOVEAL_DEVICE void round(const Accumulator<Columns>& source) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      steps[i / 4][i % 4] = arch::pack<T>(source.values[2 * i], source.values[2 * i + 1]);
  }
};

}  // namespace foveal::tile
