// A chunk's token-by-token products under a decay per channel of any strength. One warp makes them.
//
// A product needs e^(G_i - G_j) split into a factor for i and one for j. Here that goes by halving.
// At level b = 1, 2, 4 or 8, blocks of b tokens pair off, and the level serves each i of a right
// block with each j of its left one. Both factors are the decay to the border between the two
// blocks. So none exceeds 1, nothing is subtracted, and a gate after i has no part in i's products.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::chunked {

// The chunk's tokens by 16 channels. The gates are transposed, in base 2, and times kGateUnit.
struct Channels {
  Fragment queries;
  Fragment keys;
  Fragment gates;
};

template <class T>
class HalvedProducts {
 public:
  FOVEAL_DEVICE void add(const Channels& channels) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      Rows at_middle[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int word = 2 * group + half;
        const Rows rows{channels.queries[word], channels.keys[word]};
        float near[4]{};
        float far[4]{};
        arch::mma_k8<Half>(near, levels_[0], levels_[1], channels.gates[word]);
        arch::mma_k8<Half>(far, levels_[2], half == 0 ? after_ : through_, channels.gates[word]);
        const Rows decayed[]{rows, rows.decayed(near), rows.decayed(near + 2), rows.decayed(far)};
#pragma unroll
        for (int i = 0; i < kWithin; ++i) decayed[i].add_to(within_[half][i], decayed[i].keys);
        at_middle[half] = rows.decayed(far + 2);
      }
      at_middle[1].add_to(across_, at_middle[0].keys);
    }
  }

  // A pair's level is the highest bit in which its tokens differ.
  FOVEAL_DEVICE void store(TokenMatrix& query_key, TokenMatrix& key_key) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int side = i % 2;
      const int differing = tile::fragment_row(0) ^ (tile::fragment_column() + side);
      TokenMatrix& product = i < 2 ? query_key : key_key;
      product.at(1, 0, side) = across_[i];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int kind = 0; kind < kWithin; ++kind)
          if (differing >= (1 << kind) / 2) product.at(half, half, side) = within_[half][kind][i];
      }
    }
  }

 private:
  // 8 by 8 tokens: a thread's two products of queries, and then its two of keys.
  using Block = float[4];

  // A thread's share of 8 tokens by 8 channels.
  struct Rows {
    std::uint32_t queries;
    std::uint32_t keys;

    [[nodiscard]] FOVEAL_DEVICE Rows decayed(const float* exponents) const {
      const auto factors = arch::pack<T>(arch::exp2(exponents[0]), arch::exp2(exponents[1]));
      return {arch::multiply_pairs<T>(queries, factors), arch::multiply_pairs<T>(keys, factors)};
    }

    FOVEAL_DEVICE void add_to(Block& block, std::uint32_t columns) const {
      arch::mma_k8<T>(block, queries, keys, columns);
    }
  };

  // A right token sums from its block's start through itself, and a left one the rest of its block.
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t level(int block) const {
    const std::uint32_t own_block = gate_weights([&](int i, int t) { return (i ^ t) < block; });
    return own_block & ((tile::fragment_row(0) & block) != 0 ? through_ : after_);
  }

  std::uint32_t through_ = gate_weights([](int i, int t) { return t <= i; });
  std::uint32_t after_ = gate_weights([](int i, int t) { return t > i; });
  std::uint32_t levels_[3]{level(1), level(2), level(4)};

  static constexpr int kWithin = 4;  // a token with itself, and levels 1, 2 and 4
  Block within_[2][kWithin]{};       // each half of the chunk
  Block across_{};                   // level 8
};

}  // namespace foveal::gpu::delta::chunked
