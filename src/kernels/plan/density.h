// Estimates for a block pattern, which only the device can read.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/attention_problem.h"
#include "core/block_pattern.h"

namespace foveal::gpu::plan {

// The time of a tile that a mask cuts, against a plain one; from bsr-4x4.
inline constexpr double kMaskedCost = 1.25;

// The share of blocks that exist: a bound for lists, and a guess for a map.
inline double density_of(const BlockPattern& blocks) {
  constexpr double kAssumedDensity = 0.25;
  if (blocks.keep != nullptr) return kAssumedDensity;
  const double places =
      static_cast<double>(blocks.columns) * (blocks.indptr.present() ? blocks.rows : 1);
  return std::min(blocks.list_length / places, 1.0);
}

// How many blocks a tile meets along one axis, on average.
inline double blocks_met(int tile, int block) {
  return static_cast<double>(tile + block - std::gcd(tile, block)) / block;
}

// The chance that some of `count` blocks exists.
inline double chance_of_any(const BlockPattern& blocks, double count) {
  return 1 - std::pow(1 - density_of(blocks), count);
}

// The tiles of a dense kernel that skips those which a block pattern leaves empty.
struct MaskedTiles {
  int tokens = 0;
  int keys = 0;

  // Its time, against the same kernel's without a mask.
  [[nodiscard]] double cost(const AttentionProblem& problem) const {
    const BlockPattern& blocks = problem.blocks;
    return kMaskedCost *
           chance_of_any(blocks, blocks_met(std::min(tokens, problem.q_tokens), blocks.block_rows) *
                                     blocks_met(keys, blocks.block_keys));
  }
};

}  // namespace foveal::gpu::plan
