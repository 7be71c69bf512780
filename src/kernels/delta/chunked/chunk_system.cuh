// A chunk's token-by-token products, and the triangular system that they make. One warp does it.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/store_matrices.cuh"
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

using TokenMatrix = tile::Accumulator<kChunkTokens>;  // 16 by 16, with tokens along a side
using Fragment = std::uint32_t[4];                    // 16 tokens by 16 channels

FOVEAL_DEVICE tile::Operand<BFloat16, kChunkTokens> rounded(const TokenMatrix& matrix) {
  tile::Operand<BFloat16, kChunkTokens> operand;
  operand.round(matrix);
  return operand;
}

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

// Stores T with each column scaled. It goes as a bf16 number and that number's rounding error,
// since with repeated keys the errors would add up along the chunk.
template <class Factors>
FOVEAL_DEVICE void store_transform(Factors& factors, const float (&column)[kChunkTokens],
                                   float scale) {
  const int lane = tile::lane_index();
  const std::uint32_t remove_coarse = lane < kChunkTokens ? 0 : ~0U;
  arch::sync_warp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    arch::Bytes16 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float left = column[8 * half + 2 * i] * scale;
      const float right = column[8 * half + 2 * i + 1] * scale;
      const std::uint32_t coarse = arch::pack<BFloat16>(left, right) & remove_coarse;
      packed.words[i] = arch::pack<BFloat16>(left - tile::unpack<BFloat16>(coarse, 0),
                                             right - tile::unpack<BFloat16>(coarse, 1));
    }
    arch::store_shared(&factors.transform[half][lane], packed);
  }
  arch::sync_warp();
}

// -W = T' K, where the stored T' has the keys' negated scales in it.
template <class Shared>
FOVEAL_DEVICE void transform_keys(typename Shared::Tiles& tiles,
                                  typename Shared::Factors& factors) {
  const int lane = tile::lane_index();
  constexpr int kBatch = 4;  // steps of 16 channels: a panel
  Fragment transform[2];
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    arch::load_transposed_matrices(
        transform[part],
        &factors.transform[lane / 8 % 2][part * kChunkTokens + lane / 16 * 8 + lane % 8]);
  }
#pragma unroll 1
  for (int first = 0; first < Shared::kKeyDim / 16; first += kBatch) {
    Fragment keys[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      arch::load_transposed_matrices(keys[i], Shared::kPerChannel
                                                  ? tiles.readers.fragment(kChunkTokens, first + i)
                                                  : tiles.end_keys[0].fragment(0, first + i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      TokenMatrix product{};
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        arch::mma<BFloat16>(product.values, transform[part], keys[i][0], keys[i][1]);
        arch::mma<BFloat16>(product.values + 4, transform[part], keys[i][2], keys[i][3]);
      }
      arch::store_matrices(tiles.readers.fragment(kChunkTokens, first + i),
                           rounded(product).steps[0]);
    }
  }
}

// Fills in T, W, P and the queries' scales. The norms enter only here, as factors on rows.
template <class Shared>
FOVEAL_DEVICE void publish(typename Shared::Tiles& tiles, typename Shared::Factors& factors,
                           const DeltaProblem& problem, const ChunkProducts& products,
                           const float (&beta)[tile::kThreadRows]) {
  const int lane = tile::lane_index();
  tile::Operand<BFloat16, kChunkTokens> scores;
  float key_scale[tile::kThreadRows];
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int token = tile::fragment_row(row);
    const float key_norm = norm_factor(problem, products.key_squares[row]);
    const float query_norm = norm_factor(problem, products.query_squares[row]) * problem.scale;
    const float right_side = key_norm * beta[row];
    factors.query_scale.at(token) = query_norm * products.decay[row];
    key_scale[row] = arch::shuffle(-key_norm * products.decay[row], lane % 8 * tile::kRowLanes);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int first = 8 * group + tile::fragment_column();
      const auto score = [&](int side) {
        return first + side <= token ? products.query_key.at(row, group, side) * query_norm : 0;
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
  arch::store_matrices(&factors.scores[lane / kChunkTokens][lane % kChunkTokens], scores.steps[0]);
  arch::sync_warp();

  float column[kChunkTokens];
  solve(column, factors);
  store_transform(factors, column, lane / 8 % 2 == 0 ? key_scale[0] : key_scale[1]);
  transform_keys<Shared>(tiles, factors);
  store_transform(factors, column, 1);
}

}  // namespace foveal::gpu::delta::chunked
