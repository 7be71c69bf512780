// One token's step of a thread's part of the state. kernel.cu has the formulas.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/recurrent/access.h"
#include "kernels/delta/recurrent/config.h"
#include "kernels/delta/recurrent/state.cuh"
#include "kernels/delta/recurrent/token.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta {

// Advances the state by a token. Returns the output of row `thread % kSquare` of the thread's rows.
template <class Shape, PoolAccess Access>
FOVEAL_DEVICE float advance(StateTile<Shape, Access>& state, const SharedToken<Shape>& token,
                            const DeltaProblem& problem, const Work<Shape>& work) {
  tile::Vector<float, kSquare> keys[Shape::kSquares];
  float recalled[kSquare] = {};
  float read[kSquare] = {};
#pragma unroll
  for (int square = 0; square < Shape::kSquares; ++square) {
    const int first = work.own_keys(square);
    const auto decay = tile::load_vector<kSquare>(token.decay + first);
    const auto query = tile::load_vector<kSquare>(token.query + first);
    keys[square] = tile::load_vector<kSquare>(token.key + first);
#pragma unroll
    for (int i = 0; i < kSquare * kSquare; ++i) {
      const int key = i / kSquare;
      const int row = i % kSquare;
      float& element = state.elements[square][row][key];
      element = arch::rounded_product(element, decay.elements[key]);
      recalled[row] = arch::fma(element, keys[square].elements[key], recalled[row]);
      read[row] = arch::fma(element, query.elements[key], read[row]);
    }
  }

  const TokenProducts products = token.products();
  const float key_factor = norm_factor(problem, products.key_key);
  const auto value = tile::load_vector<kSquare>(token.value + work.rows_in_block());
  const auto beta = tile::load_vector<kSquare>(token.beta + work.rows_in_block());
  const int own_row = work.thread % kSquare;
  float output = 0;
#pragma unroll
  for (int row = 0; row < kSquare; ++row) {
    const float prediction = key_factor * tile::sum_over_lanes<Shape::kRowLanes>(recalled[row]);
    const float update = key_factor * beta.elements[row] * (value.elements[row] - prediction);
    const float total = tile::sum_over_lanes<Shape::kRowLanes>(read[row]);
    if (row == own_row) output = arch::fma(update, products.query_key, total);
#pragma unroll
    for (int i = 0; i < Shape::kSquares * kSquare; ++i) {
      float& element = state.elements[i / kSquare][row][i % kSquare];
      element = arch::fma(update, keys[i / kSquare].elements[i % kSquare], element);
    }
  }
  return output * (problem.scale * norm_factor(problem, products.query_query));
}

template <class Shape>
FOVEAL_DEVICE void store_output(const DeltaProblem& problem, const Stream& out,
                                const Work<Shape>& work, int token, float output) {
  const int row = work.own_rows() + work.lane_in_row();
  if (work.lane_in_row() >= kSquare || row >= problem.value_dim) return;
  tile::store_as<1>(out.address(work, token, work.head, row), out.dtype, 0, {output});
}

}  // namespace foveal::gpu::delta
