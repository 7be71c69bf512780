// A warp's 16 key channels of half a record's tokens, with the channels as rows.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

using Slab = tile::Accumulator<kHalfTokens>;
using PackedSlab = tile::Operand<BFloat16, kHalfTokens>;

inline constexpr int kOwnTokens = 2 * kGroups;  // of a thread

// A group's two words: one for each of the thread's channels.
template <class T>
FOVEAL_DEVICE const std::uint32_t* words_of(const tile::Operand<T, kHalfTokens>& slab, int group) {
  return slab.steps[group / 2] + 2 * (group % 2);
}

// Where a thread stands in the block. Each stage makes its own, or all that follows from it would
// be worked out before the main loop, and spilled.
struct Seat {
  unsigned warp = tile::warp_index();
  int half = static_cast<int>(warp / kHalfWarps);
  int column = static_cast<int>(warp % kHalfWarps);  // of 16 channels
  int lane = tile::lane_index();
  tile::FragmentPlace rows_first = tile::FragmentPlace::rows_first();

  // In the part.
  [[nodiscard]] FOVEAL_DEVICE int channel(int row) const {
    return kSquareSide * column + 8 * row + lane / tile::kRowLanes;
  }

  // In the record. `own` counts this thread's tokens.
  [[nodiscard]] FOVEAL_DEVICE int token(int own) const {
    return kHalfTokens * half + own / 2 * 8 + 2 * (lane % tile::kRowLanes) + own % 2;
  }

  [[nodiscard]] FOVEAL_DEVICE Two of_group(const PerToken& numbers, int group) const {
    return numbers.pair(token(2 * group));
  }

  // Each moves a block of 16 tokens, of this warp's half or of the other.
  FOVEAL_DEVICE void load(Fragment& words, KeyTile& tile, int of_half, int block) const {
    arch::load_transposed_matrices(words, address(tile, of_half, block));
  }

  FOVEAL_DEVICE void store(KeyTile& tile, int block, const Fragment& words) const {
    arch::store_transposed_matrices(address(tile, half, block), words);
  }

  [[nodiscard]] FOVEAL_DEVICE PackedSlab load(KeyTile& tile, int of_half) const {
    PackedSlab slab;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) load(slab.steps[block], tile, of_half, block);
    return slab;
  }

  FOVEAL_DEVICE void store(KeyTile& tile, DType dtype, const Slab& slab) const {
    const auto store_as = [&]<class T>(T) {
      tile::Operand<T, kHalfTokens> packed;
      packed.round(slab);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) store(tile, block, packed.steps[block]);
    };
    dtype == DType::float16 ? store_as(Half{}) : store_as(BFloat16{});
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE void* address(KeyTile& tile, int of_half, int block) const {
    return rows_first.in(tile, kHalfTokens * of_half + kSquareSide * block, column);
  }
};

// Multiplies a group's two columns of this thread by their tokens' factors.
FOVEAL_DEVICE void scale_group(Slab& slab, int group, const PerToken& factors, const Seat& seat) {
  const Two pair = seat.of_group(factors, group);
#pragma unroll
  for (int i = 0; i < 4; ++i) slab.values[4 * group + i] *= pair.elements[i % 2];
}

// Each of a thread's tokens' sum over its two channels of `left * right`.
struct TokenDots {
  float of_token[kOwnTokens]{};

  FOVEAL_DEVICE void add(const PackedSlab& left, const Slab& right, float sign = 1) {
#pragma unroll
    for (int i = 0; i < Slab::kValues; ++i) {
      float& sum = of_token[i / 4 * 2 + i % 2];
      sum = arch::fma(sign * left.at(i / 2 % 2, i / 4, i % 2), right.values[i], sum);
    }
  }

  // The token whose sum `over_channels` gives this lane.
  FOVEAL_DEVICE static int token_of(const Seat& seat) {
    return seat.token(seat.lane / tile::kRowLanes);
  }

  // At each stage a lane keeps half of its tokens, and gives the others to a partner.
  FOVEAL_DEVICE float over_channels(int lane) {
#pragma unroll
    for (int kept = kOwnTokens / 2; kept >= 1; kept /= 2) {
      const bool keeps_later = (lane & tile::kRowLanes * kept) != 0;
#pragma unroll
      for (int i = 0; i < kOwnTokens / 2; ++i) {
        if (i >= kept) continue;
        const float given = keeps_later ? of_token[i] : of_token[kept + i];
        of_token[i] = (keeps_later ? of_token[kept + i] : of_token[i]) +
                      arch::shuffle_xor(given, tile::kRowLanes * kept);
      }
    }
    return of_token[0];
  }
};

// A warp's sum over its channels. Those of a later part join those of the first.
FOVEAL_DEVICE void publish_sum(PerToken (&sums)[kHalfWarps], float sum, int part,
                               const Seat& seat) {
  float& own = sums[seat.column].at(TokenDots::token_of(seat));
  own = part > 0 ? own + sum : sum;
}

FOVEAL_DEVICE float sum_over_warps(PerToken (&sums)[kHalfWarps], int token) {
  float total = sums[0].at(token);
#pragma unroll
  for (int column = 1; column < kHalfWarps; ++column) total += sums[column].at(token);
  return total;
}

}  // namespace foveal::gpu::delta::backward::chunked
