// The coarse branch of Video Sparse Attention. Means and scores are rounded to the inputs' type at
// fixed steps, because those roundings decide which tiles a trained model selects. Their sums are
// taken in fp64, so that the order of a sum, and with it the instruction set, does not.
#pragma once

#include <cstdint>

#include "core/video_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/row_total.h"

namespace foveal::cpu::FOVEAL_ISA {

template <class T>
FOVEAL_INLINE Floats rounded_to(Floats x) {
  T elements[kLanes];
  store(elements, x);
  return load(elements);
}

// Where fp16 would overflow, a score keeps fp16's precision.
template <class T>
FOVEAL_INLINE Floats rounded_score(Floats x) {
  const Floats rounded = rounded_to<T>(x);
  return rounded * 0 == 0 ? rounded : rounded_to<T>(x * 0x1p-26F) * 0x1p26F;
}

inline void pool_tile(const Rows& rows, int width, const TileTokens& tile, float* mean) {
  with_typed(rows.data, rows.dtype, [&]<class T>(const T* data) {
    Doubles sums[kMaxHeadSize / kLanes] = {};
    for (int slot = 0; slot < tile.count; ++slot) {
      const T* row = data + offset_of(rows.strides, {tile.batch, tile.tokens[slot], tile.head});
      for (int at = 0; at < width; at += kLanes) {
        sums[at / kLanes] += __builtin_convertvector(load_from_row(row, at, width), Doubles);
      }
    }
    const auto size = static_cast<float>(larger(tile.count, 1));
    for (int at = 0; at < width; at += kLanes) {
      const Floats sum = __builtin_convertvector(sums[at / kLanes], Floats);
      store_to_row(mean, at, width, rounded_to<T>(sum / size));
    }
  });
}

inline float dot_product(const float* a, const float* b, int width) {
  Doubles sums{};
  for (int at = 0; at < width; at += kLanes) {
    sums += __builtin_convertvector(load_from_row(a, at, width), Doubles) *
            __builtin_convertvector(load_from_row(b, at, width), Doubles);
  }
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return static_cast<float>(sum);
}

inline void attend_coarse(const VideoProblem& problem, const CoarseTask& task) {
  const int width = problem.attention.head_dim;
  const int tiles = problem.keys.count;
  for (std::int64_t tile = 0; tile < tiles; ++tile) {
    task.scores[tile] = task.key_sizes[tile] == 0
                            ? -kInfinity
                            : dot_product(task.query_mean, task.key_means + tile * width, width);
  }
  const float root = __builtin_sqrtf(static_cast<float>(width));
  with_typed(problem.attention.q.data, problem.attention.q.dtype, [&]<class T>(const T* /*data*/) {
    for (int tile = 0; tile < tiles; tile += kLanes) {
      const Floats dots = rounded_score<T>(load_some(task.scores + tile, 1, tiles - tile));
      store_some(task.scores + tile, 1, tiles - tile, rounded_score<T>(dots / root));
    }
  });

  // Each key tile is a state of one key. A total would skip an infinite score, as if empty.
  RowTotal total;
  total.clear(width);
  for (std::int64_t tile = 0; tile < tiles; ++tile) {
    const float score = task.scores[tile];
    total.add(task.value_means + tile * width, score == kInfinity ? __builtin_nanf("") : score, 1);
  }
  total.finish({}, {.out = {task.out}}, {});
}

inline void join_branches(const VideoProblem& problem, const TileTokens& tile, const float* coarse,
                          const float* fine) {
  const int width = problem.attention.head_dim;
  const Rows& out = problem.attention.outputs.out;
  const bool has_gate = problem.gate.data != nullptr;
  float gate[kMaxHeadSize];
  with_typed(out.data, out.dtype, [&](auto* data) {
    for (int slot = 0; slot < tile.count; ++slot, fine += width) {
      const RowIndex row{tile.batch, tile.tokens[slot], tile.head};
      if (has_gate) convert_row(problem.gate, row, width, gate);
      auto* target = data + offset_of(out.strides, row);
      for (int at = 0; at < width; at += kLanes) {
        const Floats factor = has_gate ? load(gate + at) : splat(1);
        store_to_row(target, at, width,
                     factor * load_from_row(coarse, at, width) + load_from_row(fine, at, width));
      }
    }
  });
}

}  // namespace foveal::cpu::FOVEAL_ISA
