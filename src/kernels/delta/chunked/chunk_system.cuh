// A chunk's token-by-token products, and the triangular system that they make. One warp does it.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

using TokenMatrix = tile::Accumulator<kChunkTokens>;
using Fragment = std::uint32_t[4];  // 16 tokens by 16 channels

// sum += left * right^T
template <class T>
FOVEAL_DEVICE void add_products(TokenMatrix& sum, const Fragment& left, const Fragment& right) {
  arch::mma<T>(sum.values, left, right[0], right[2]);
  arch::mma<T>(sum.values + 4, left, right[1], right[3]);
}

FOVEAL_DEVICE float diagonal(const TokenMatrix& matrix, int row) {
  const int in_group = tile::fragment_row(0);
  const float candidate = in_group % 2 == 0 ? matrix.at(row, row, 0) : matrix.at(row, row, 1);
  return arch::shuffle(candidate, tile::kRowLanes * in_group + in_group / 2);
}

// Of q and k before their norms. Above the diagonal the first two may hold anything.
struct ChunkProducts {
  TokenMatrix key_key{};
  TokenMatrix query_key{};
  float key_squares[tile::kThreadRows]{};
  float query_squares[tile::kThreadRows]{};
  // Decays that the tiles do not carry: from the chunk's start to this thread's two tokens.
  float decay[tile::kThreadRows]{1, 1};
};

// Forward substitution in fp32: lanes j and j + 16 find column j of T.
template <class Factors>
FOVEAL_DEVICE void solve(Factors& factors) {
  const int lane = tile::lane_index();
  float column[kChunkTokens];
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i) {
    Four row[kChunkTokens / 4];
#pragma unroll
    for (int part = 0; part <= i / 4; ++part) row[part] = factors.system[i][part];
    column[i] = lane % kChunkTokens == i ? row[i / 4].elements[i % 4] : 0;
#pragma unroll
    for (int j = 0; j < i; ++j)
      column[i] = arch::fma(-row[j / 4].elements[j % 4], column[j], column[i]);
  }
  arch::sync_warp();

  // With repeated keys, T's rounding errors would add up along the chunk.
  const float remove_rounded = lane < kChunkTokens ? 0 : -1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    arch::Bytes16 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float left = column[8 * half + 2 * i];
      const float right = column[8 * half + 2 * i + 1];
      const std::uint32_t rounded = arch::pack<BFloat16>(left, right);
      packed.words[i] = arch::pack<BFloat16>(
          arch::fma(tile::unpack<BFloat16>(rounded, 0), remove_rounded, left),
          arch::fma(tile::unpack<BFloat16>(rounded, 1), remove_rounded, right));
    }
    arch::store_shared(&factors.transform[half][lane], packed);
  }
}

// Fills in T, P and the tokens' scales. The norms enter only here, as factors on rows.
template <class Factors>
FOVEAL_DEVICE void publish(Factors& factors, const DeltaProblem& problem,
                           const ChunkProducts& products, const float (&beta)[tile::kThreadRows]) {
  tile::Operand<BFloat16, kChunkTokens> scores;
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int token = tile::fragment_row(row);
    const float key_norm = norm_factor(problem, products.key_squares[row]);
    const float query_norm = norm_factor(problem, products.query_squares[row]) * problem.scale;
    const float right_side = key_norm * beta[row];
    if (tile::fragment_column() == 0) {
      factors.query_scale.at(token) = query_norm * products.decay[row];
      factors.key_scale.at(token) = -key_norm * products.decay[row];
    }
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int first = 8 * group + tile::fragment_column();
      const auto score = [&](int side) {
        return first + side <= token ? products.query_key.at(row, group, side) * query_norm : 0;
      };
      const auto coefficient = [&](int side) {
        return first + side == token
                   ? right_side
                   : products.key_key.at(row, group, side) * key_norm * right_side;
      };
      if (group > row) {
        scores.set(row, group, 0, 0);
        continue;
      }
      scores.set(row, group, score(0), score(1));
      tile::store_vector<2>(&factors.system[token][first / 4].elements[first % 4],
                            {{coefficient(0), coefficient(1)}});
    }
  }
  const Fragment& words = scores.steps[0];
  arch::store_shared(&factors.scores[tile::lane_index()],
                     {{words[0], words[1], words[2], words[3]}});
  arch::sync_warp();
  solve(factors);
}

}  // namespace foveal::gpu::delta::chunked
