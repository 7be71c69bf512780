// States and updates in bf16, in the order in which the tensor cores hold them, so that no kernel
// rearranges them. Each is made of squares of 16 by 16 elements.
//
// A square has values as its rows, and keys or tokens as its columns. It is a fragment's four plain
// matrices of 8 by 8 elements, one after another. Squares go by rows too.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/delta_saved.h"
#include "foveal/delta_rule.h"

namespace foveal::gpu::delta::chunked {

inline constexpr int kSquareSide = 16;
inline constexpr int kRecordChunks = kDeltaChunkTokens / kSquareSide;

inline constexpr int kSquareWords = kSquareSide * kSquareSide / 2;

struct alignas(16) Square {
  std::uint32_t words[kSquareWords];
};

// In fp32, for the states between a sequence's slices. Lane i has `halves[.][i]`.
struct alignas(16) WideSquare {
  float halves[2][kSquareWords / 4][4];
};

// A matrix of squares for each record and value head. Null data means absent.
template <class T>
struct SquaresOf {
  T* data = nullptr;
  int heads = 0;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] constexpr bool present() const { return data != nullptr; }

  [[nodiscard]] constexpr std::int64_t count(std::int64_t records) const {
    return records * heads * rows * columns;
  }

  [[nodiscard]] constexpr T* at(std::int64_t record, int head, int row = 0, int column = 0) const {
    return data + ((record * heads + head) * rows + row) * columns + column;
  }
};

using Squares = SquaresOf<Square>;
using WideSquares = SquaresOf<WideSquare>;

constexpr Squares state_squares(const DeltaProblem& problem, int state_rows, void* data = nullptr) {
  return {static_cast<Square*>(data), problem.value_heads, ceil_div(state_rows, kSquareSide),
          ceil_div(problem.key_dim, kSquareSide)};
}

// The two parts of `problem.saved`.
struct Saved {
  Squares states{};
  Squares updates{};
};

constexpr Saved saved_squares(const DeltaProblem& problem) {
  if (problem.saved == nullptr) return {};
  const Squares states = state_squares(problem, problem.value_dim, problem.saved);
  return {states, {states.at(record_count(problem), 0), states.heads, states.rows, kRecordChunks}};
}

// What the reverse scan leaves of each token of its chunks, for the other gradients.
struct alignas(16) TokenFactors {
  float query_norm;
  float key_norm;
  float exponent;  // only for a decay per head: G from the chunk's start, in base 2
};

}  // namespace foveal::gpu::delta::chunked
