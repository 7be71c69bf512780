// A warp's two products with one step of keys.
//
// FP8 is dequantized to fp16 in registers. Channels are taken in whatever order needs no exchange
// between lanes: a lane holds the same chunks of its queries as of its keys.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/paged/decode/sm80/storage.cuh"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

template <class S>
using Queries = tile::Operand<typename S::Operand, S::kHeadDim>;

// The chunk of a row of q that this lane holds for steps 2 * index and the next.
template <class S>
FOVEAL_DEVICE int query_chunk(int index) {
  const int lane = tile::lane_index() % tile::kRowLanes;
  return S::kFp8 ? index / 2 * 8 + 2 * lane + index % 2 : 4 * index + lane;
}

template <class S>
FOVEAL_DEVICE tile::Accumulator<S::kStepKeys> score(const Queries<S>& queries, const char* keys) {
  const int lane = tile::lane_index();
  const int start = S::offset(lane / tile::kRowLanes, lane % tile::kRowLanes);
  tile::Accumulator<S::kStepKeys> scores{};
#pragma unroll
  for (int chunk = 0; chunk < S::kRowChunks; chunk += tile::kRowLanes) {
#pragma unroll
    for (int key = 0; key < S::kStepKeys; key += 8) {
      const arch::Bytes16 bits = arch::load_shared(keys + S::moved(start, key, chunk));
      float* const sums = scores.values + key / 2;
      if constexpr (S::kFp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          std::uint32_t low = 0;
          std::uint32_t high = 0;
          tile::dequantize<typename S::Element, 0x3210>(bits.words[i], low, high);
          arch::mma<Half>(sums, queries.steps[chunk + i], low, high);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          arch::mma<typename S::Operand>(sums, queries.steps[chunk / 2 + i], bits.words[2 * i],
                                         bits.words[2 * i + 1]);
        }
      }
    }
  }
  return scores;
}

// With FP8, of each 16 columns of `out` the first 8 are the even channels, and the rest the odd.
template <class S>
FOVEAL_DEVICE void add_values(tile::Accumulator<S::kHeadDim>& out,
                              const tile::Operand<typename S::Operand, S::kStepKeys>& weights,
                              const char* values) {
  const int start = S::offset(tile::lane_index() % 16, tile::lane_index() / 16);
#pragma unroll
  for (int key = 0; key < S::kStepKeys; key += 16) {
#pragma unroll
    for (int chunk = 0; chunk < S::kRowChunks; chunk += 2) {
      std::uint32_t words[4];
      arch::load_transposed_matrices(words, values + S::moved(start, key, chunk));
      const auto& left = weights.steps[key / 16];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (S::kFp8) {
          // A word has two channels of one key, and then of the next.
          std::uint32_t even[2];
          std::uint32_t odd[2];
          tile::dequantize<typename S::Element, 0x3120>(words[2 * i], even[0], odd[0]);
          tile::dequantize<typename S::Element, 0x3120>(words[2 * i + 1], even[1], odd[1]);
          arch::mma<Half>(out.values + 8 * (chunk + i), left, even[0], even[1]);
          arch::mma<Half>(out.values + 8 * (chunk + i) + 4, left, odd[0], odd[1]);
        } else {
          arch::mma<typename S::Operand>(out.values + 4 * (chunk + i), left, words[2 * i],
                                         words[2 * i + 1]);
        }
      }
    }
  }
}

// Stores this lane's part of a row of `out`, with the channels in their true order.
template <class S>
FOVEAL_DEVICE void store_row(float* target, const tile::Accumulator<S::kHeadDim>& out, int row) {
  if constexpr (S::kFp8) {
#pragma unroll
    for (int group = 0; group < S::kHeadDim / 8; group += 2) {
      tile::store_vector<4>(target + 8 * group + 2 * tile::fragment_column(),
                            {{out.at(row, group, 0), out.at(row, group + 1, 0),
                              out.at(row, group, 1), out.at(row, group + 1, 1)}});
    }
  } else {
#pragma unroll
    for (int group = 0; group < S::kHeadDim / 8; ++group) {
      tile::store_vector<2>(target + 8 * group + tile::fragment_column(),
                            {{out.at(row, group, 0), out.at(row, group, 1)}});
    }
  }
}

}  // namespace foveal::gpu::paged::decode::sm80
