// How `quantize` deals a tensor out to threads.
//
// A set is the rows that share a scale which is to be found; with given scales, all rows are one
// set. It is cut into tiles, and `parts` blocks take those in turn. In a tile, a thread has one
// chunk of adjacent elements in each of a few rows.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/quantize_problem.h"

namespace foveal::gpu::quantizer {

inline constexpr int kMostThreads = 256;
inline constexpr int kBlocksPerSm = 4;

// The rows that a thread loads at once. An SM needs tens of kilobytes in flight.
constexpr int thread_rows(int chunk_elements) { return chunk_elements == 1 ? 16 : 4; }

// A distance in each of the three tensors, in elements.
struct Offsets {
  std::int64_t x = 0;
  std::int64_t out = 0;
  std::int64_t scale = 0;

  friend constexpr bool operator==(const Offsets&, const Offsets&) = default;

  friend constexpr Offsets operator*(const Offsets& step, unsigned count) {
    return {step.x * count, step.out * count, step.scale * count};
  }

  friend constexpr Offsets operator+(const Offsets& a, const Offsets& b) {
    return {a.x + b.x, a.out + b.out, a.scale + b.scale};
  }
};

// It counts either sets or a set's tiles. The other count is 1.
struct OuterAxis {
  Divisor sets{};
  Divisor tiles{};
  Offsets step{};
};

struct Plan {
  int chunk_elements = 1;  // 16 bytes of x, if the alignment allows
  int width = 0;
  int rows = 0;  // along the axis that tiles cut
  Offsets row_step{};
  OuterAxis head{};
  OuterAxis batch{};

  int threads = 0;
  Divisor row_threads{};  // side by side in one row
  int rows_at_once = 0;
  Divisor column_tiles{};
  Divisor row_tiles{};

  Divisor sets{};
  int tiles = 0;  // of one set
  int parts = 0;
};

Plan make_plan(const QuantizeProblem& problem, int num_sms);

}  // namespace foveal::gpu::quantizer
