// A chunk's token-by-token products when each channel has its own decay. One warp makes them.
//
// A product needs e^(G_i - G_j) split into a factor for i and one for j. That goes by halving. At
// level b = 1, 2, 4 or 8, blocks of b tokens pair off, and the level serves each i of a right block
// with each j of its left one. Both factors are the decay to the border between the two blocks. So
// none exceeds 1, nothing is subtracted, and a gate after i has no part in i's products.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::chunked {

// Gates are summed on the tensor cores, in fp16; this lifts slow ones out of its subnormal range.
inline constexpr float kGateUnit = 64;

// A thread's share of 8 tokens by 8 channels. The gates are transposed, in base 2, times kGateUnit.
struct Patch {
  std::uint32_t queries;
  std::uint32_t keys;
  std::uint32_t gates;
};

using Patches = Patch[2];  // the same channels, in the chunk's first half and in its second

// Two kinds of decay, each for a thread's two elements of a patch.
struct Decays {
  float values[4]{};

  template <class T>
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t packed(int kind) const {
    return arch::pack<T>(values[2 * kind], values[2 * kind + 1]);
  }
};

// Each exponent is a sum of gates, and so a product with weights of 0 and 1.
class GateSums {
 public:
  // Tokens past the chunk's end do not decay. The compiler would rebuild constant zeros in the
  // loop.
  FOVEAL_DEVICE explicit GateSums(int tokens) {
    const auto real = [&](int half) {
      return weights([&](int, int t) { return 8 * half + t < tokens; });
    };
    const Fragment ends[2]{{through_, after_ & real(0), real(2), real(1)},
                           {real(0), real(3), through_ & real(1), after_ & real(1)}};
#pragma unroll
    for (int i = 0; i < 8; ++i) ends_[i / 4][i % 4] = ends[i / 4][i % 4];
  }

  [[nodiscard]] FOVEAL_DEVICE Decays levels_1_and_2(const Patch& patch) const {
    return within_half(levels_[0], levels_[1], patch);
  }

  [[nodiscard]] FOVEAL_DEVICE Decays levels_4_and_8(int half, const Patch& patch) const {
    return within_half(levels_[2], half == 0 ? after_ : through_, patch);
  }

  // From the chunk's start through each token, and from the next token to the chunk's end.
  [[nodiscard]] FOVEAL_DEVICE Decays to_chunk_ends(int half, const Patches& patches) const {
    Decays sums;
    arch::mma<Half>(sums.values, ends_[half], patches[0].gates, patches[1].gates);
    return exponentials(sums);
  }

 private:
  // `counts(i, t)` says whether gate t is in the sum of token i. Both count within a half.
  template <class Counts>
  FOVEAL_DEVICE static std::uint32_t weights(const Counts& counts) {
    const auto weight = [&](int side) {
      return counts(tile::fragment_row(0), tile::fragment_column() + side) ? 1 / kGateUnit : 0;
    };
    return arch::pack<Half>(weight(0), weight(1));
  }

  // A right token sums from its block's start through itself, and a left one the rest of its block.
  FOVEAL_DEVICE std::uint32_t level(int block) const {
    const std::uint32_t own_block = weights([&](int i, int t) { return (i ^ t) < block; });
    return own_block & ((tile::fragment_row(0) & block) != 0 ? through_ : after_);
  }

  FOVEAL_DEVICE static Decays within_half(std::uint32_t first, std::uint32_t second,
                                          const Patch& patch) {
    Decays sums;
    arch::mma_k8<Half>(sums.values, first, second, patch.gates);
    return exponentials(sums);
  }

  FOVEAL_DEVICE static Decays exponentials(Decays sums) {
#pragma unroll
    for (float& value : sums.values) value = arch::exp2(value);
    return sums;
  }

  std::uint32_t through_ = weights([](int i, int t) { return t <= i; });
  std::uint32_t after_ = weights([](int i, int t) { return t > i; });
  std::uint32_t levels_[3]{level(1), level(2), level(4)};
  Fragment ends_[2];
};

// 8 by 8 tokens: a thread's two products of queries, and then its two of keys.
template <class T>
struct ProductBlock {
  float values[4]{};

  FOVEAL_DEVICE void add(const Patch& rows, std::uint32_t columns) {
    arch::mma_k8<T>(values, rows.queries, rows.keys, columns);
  }

  FOVEAL_DEVICE void add(const Patch& patch) { add(patch, patch.keys); }

  // Keeps the pairs of `level` and above. A pair's level is the highest bit in which it differs.
  FOVEAL_DEVICE void store(ChunkProducts& products, int row_half, int half, int level) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if ((tile::fragment_row(0) ^ (tile::fragment_column() + side)) < level) continue;
      products.query_key.at(row_half, half, side) = values[side];
      products.key_key.at(row_half, half, side) = values[2 + side];
    }
  }
};

template <class T>
FOVEAL_DEVICE Patch decayed(const Patch& patch, const Decays& decays, int kind) {
  const std::uint32_t factors = decays.packed<T>(kind);
  return {arch::multiply_pairs<T>(patch.queries, factors),
          arch::multiply_pairs<T>(patch.keys, factors), patch.gates};
}

template <class T>
class HalvedProducts {
 public:
  FOVEAL_DEVICE void add(const Patches& patches, const GateSums& sums) {
    Patch at_middle[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Patch& patch = patches[half];
      const Decays near = sums.levels_1_and_2(patch);
      const Decays far = sums.levels_4_and_8(half, patch);
      query_squares_[half].add(patch, patch.queries);
      within_[half][0].add(patch);
      within_[half][1].add(decayed<T>(patch, near, 0));
      within_[half][2].add(decayed<T>(patch, near, 1));
      within_[half][3].add(decayed<T>(patch, far, 0));
      at_middle[half] = decayed<T>(patch, far, 1);
    }
    across_.add(at_middle[1], at_middle[0].keys);
  }

  [[nodiscard]] FOVEAL_DEVICE ChunkProducts gather() const {
    ChunkProducts products;
    across_.store(products, 1, 0, 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) within_[half][i].store(products, half, half, (1 << i) / 2);
      products.key_squares[half] = diagonal(products.key_key, half);
      products.query_squares[half] = diagonal(query_squares_[half].values);
    }
    return products;
  }

 private:
  ProductBlock<T> within_[2][4];  // in each half: a token with itself, and levels 1, 2 and 4
  ProductBlock<T> across_;        // level 8
  ProductBlock<T> query_squares_[2];
};

}  // namespace foveal::gpu::delta::chunked
