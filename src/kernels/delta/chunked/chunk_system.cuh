// A chunk's token-by-token products, and the triangular system that they make. One warp does it.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/storage.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

// What a chunk is prepared for.
enum class Use : std::uint8_t {
  forward,
  map,      // forward, with no queries
  reverse,  // the end keys need no second number
};

// Of q and k before their norms. Above the diagonal the first two may hold anything.
struct ChunkProducts {
  TokenMatrix key_key{};
  TokenMatrix query_key{};
  float key_squares[tile::kThreadRows]{};
  float query_squares[tile::kThreadRows]{};
  // Decays that the tiles do not carry: from the chunk's start to this thread's two tokens.
  float exponent[tile::kThreadRows]{};
  float decay[tile::kThreadRows]{1, 1};
};

// Forward substitution in fp32: lanes j and j + 16 find column j of T.
template <class Factors>
FOVEAL_DEVICE void solve(float (&column)[kChunkTokens], Factors& factors) {
  const int own = tile::lane_index() % kChunkTokens;
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kChunkTokens / 4; ++part) {
      if (4 * part > i) continue;
      const Four row = factors.system[i][part];
#pragma unroll
      for (int j = 4 * part; j < 4 * part + 4; ++j) {
        if (j < i) sum = arch::fma(-row.elements[j % 4], column[j], sum);
        if (j == i) column[i] = own == i ? row.elements[j % 4] : sum;
      }
    }
  }
}

// T goes as a bf16 number and that number's rounding error, since with repeated keys the errors
// would add up along the chunk.
template <class Factors>
FOVEAL_DEVICE void store_transform(Factors& factors, const float (&column)[kChunkTokens]) {
  const int lane = tile::lane_index();
  const std::uint32_t remove_coarse = lane < kChunkTokens ? 0 : ~0U;
  arch::sync_warp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    arch::Bytes16 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float left = column[8 * half + 2 * i];
      const float right = column[8 * half + 2 * i + 1];
      packed.words[i] =
          remainder_of(left, right, arch::pack<BFloat16>(left, right) & remove_coarse);
    }
    arch::store_shared(&factors.transform[lane / kChunkTokens].rows[half][lane % kChunkTokens],
                       packed);
  }
}

// Fills in T, P and the tokens' scales. The norms enter only here, as factors on rows. They also go
// to `kept`, if that is not null.
template <Use For, class Factors>
FOVEAL_DEVICE void publish(Factors& factors, const DeltaProblem& problem,
                           const ChunkProducts& products, const float (&beta)[tile::kThreadRows],
                           TokenFactors* kept) {
  const int lane = tile::lane_index();
  const int first_column = tile::fragment_column();
  tile::Operand<BFloat16, kChunkTokens> scores;
  arch::sync_warp();
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int token = lane / tile::kRowLanes + 8 * row;
    const float query_norm = norm_factor(problem, products.query_squares[row]);
    const float key_norm = norm_factor(problem, products.key_squares[row]);
    if (For == Use::reverse && kept != nullptr && first_column == 0)
      kept[token] = {query_norm, key_norm, products.exponent[row]};
    const float query_scale = query_norm * problem.scale;
    const float right_side = key_norm * beta[row];
    if (For != Use::map) factors.query_scale.at(token) = query_scale * products.decay[row];
    factors.key_scale.at(token) = -key_norm * products.decay[row];
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int first = 8 * group + first_column;
      const auto score = [&](int side) {
        return first + side <= token ? products.query_key.at(row, group, side) * query_scale : 0;
      };
      const auto coefficient = [&](int side) {
        return first + side == token
                   ? right_side
                   : products.key_key.at(row, group, side) * (key_norm * right_side);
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
  if constexpr (For != Use::map) store_square(factors.scores, scores.steps[0], lane);
  arch::sync_warp();

  float column[kChunkTokens];
  solve(column, factors);
  store_transform(factors, column);
}

}  // namespace foveal::gpu::delta::chunked
