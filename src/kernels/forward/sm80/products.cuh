// A warp's two products with a tile of keys.
//
// FP8 is dequantized to fp16 in registers, with channels in whatever order needs no exchange
// between lanes. Of each 16, a lane gets four neighbours of K, and queries.cuh arranges Q to match.
// The output's first 8 columns are the even channels, and the rest the odd.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/dequantize.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

// Where this lane's matrices start in Q and V, and in K.
template <int Rows>
FOVEAL_DEVICE TilePlace<Rows> row_place(int lane) {
  return TilePlace<Rows>(lane % 16, lane / 16);
}

template <class S>
FOVEAL_DEVICE TilePlace<kTileKeys> key_place(int lane) {
  return TilePlace<kTileKeys>(S::kFp8 ? lane : lane / 16 * 8 + lane % 8,
                              S::kFp8 ? 0 : lane / 8 % 2);
}

// Only the loop for dequantized keys is faster for keeping those in registers.
template <class S>
struct KeptPlaces {
  TilePlace<kTileKeys> rows{0, 0};
  TilePlace<kTileKeys> keys{0, 0};

  FOVEAL_DEVICE KeptPlaces() {
    if constexpr (S::kDequantized) {
      rows = row_place<kTileKeys>(tile::lane_index()).kept();
      keys = key_place<S>(tile::lane_index()).kept();
    }
  }
};

// Calls `meanwhile` a quarter of the way through.
template <class S, class Action>
FOVEAL_DEVICE void score(typename S::Scores& scores, S& shared, const KeptPlaces<S>& kept, int warp,
                         const Action& meanwhile) {
  const int lane = tile::lane_index();
  const auto q_place =
      S::kDequantized ? TilePlace<S::kWarpRows>(kept.rows) : row_place<S::kWarpRows>(lane);
  const auto k_place = S::kDequantized ? kept.keys : key_place<S>(lane);
#pragma unroll
  for (int band = 0; band < S::kBands; ++band) scores[band] = {};
#pragma unroll
  for (int step = 0; step < S::kHeadDim / 16; ++step) {
    if (step == S::kHeadDim / 64) meanwhile();
    std::uint32_t queries[S::kBands][4];
#pragma unroll
    for (int band = 0; band < S::kBands; ++band)
      arch::load_matrices(queries[band], q_place.moved(&shared.queries(warp), 16 * band, 2 * step));
    const auto multiply = [&](int key, std::uint32_t low, std::uint32_t high) {
#pragma unroll
      for (int band = 0; band < S::kBands; ++band)
        arch::mma<typename S::Operand>(scores[band].values + key / 2, queries[band], low, high);
    };
#pragma unroll
    for (int key = 0; key < kTileKeys; key += S::kFp8 ? 32 : 16) {
      std::uint32_t words[4];
      arch::load_matrices(words, k_place.moved(&shared.k, key, S::kFp8 ? step : 2 * step));
      if constexpr (S::kFp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          std::uint32_t pairs[2];
          tile::dequantize<typename S::Element, 0x3210>(words[i], pairs[0], pairs[1]);
          multiply(key + 8 * i, pairs[0], pairs[1]);
        }
      } else {
        multiply(key, words[0], words[1]);
        multiply(key + 8, words[2], words[3]);
      }
    }
  }
}

// The weights of each 16 keys need only be there once `prepare(step)` has returned.
template <class S, class Prepare>
FOVEAL_DEVICE void add_values(typename S::Output& output, const typename S::Weights& weights,
                              S& shared, const KeptPlaces<S>& kept, const Prepare& prepare) {
  const auto place = S::kDequantized ? kept.rows : row_place<kTileKeys>(tile::lane_index());
  constexpr int kChunkChannels = tile::kChunkBytes / sizeof(typename S::Element);
#pragma unroll
  for (int step = 0; step < kTileKeys / 16; ++step) {
    prepare(step);
    const auto multiply = [&](int column, std::uint32_t low, std::uint32_t high) {
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        arch::mma<typename S::Weight>(output[band].values + column / 2, weights[band].steps[step],
                                      low, high);
      }
    };
#pragma unroll
    for (int chunk = 0; chunk < S::kValueDim / kChunkChannels; chunk += 2) {
      std::uint32_t words[4];
      arch::load_transposed_matrices(words, place.moved(&shared.v, 16 * step, chunk));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = (chunk + i) * kChunkChannels;
        if constexpr (S::kFp8) {
          std::uint32_t even[2];
          std::uint32_t odd[2];
          tile::dequantize<typename S::Element, 0x3120>(words[2 * i], even[0], odd[0]);
          tile::dequantize<typename S::Element, 0x3120>(words[2 * i + 1], even[1], odd[1]);
          multiply(column, even[0], even[1]);
          multiply(column + 8, odd[0], odd[1]);
        } else {
          multiply(column, words[2 * i], words[2 * i + 1]);
        }
      }
    }
  }
}

// Two neighbouring channels of a row of the output.
struct ChannelPair {
  int channel;
  float values[2];
};

// This thread has one pair for each group of 8 columns.
template <class S>
FOVEAL_DEVICE ChannelPair pair_of(const tile::Accumulator<S::kValueDim>& output, int row,
                                  int group) {
  if constexpr (S::kFp8) {
    return {group / 2 * 16 + 2 * tile::fragment_column() + group % 2 * 2,
            {output.at(row, group & ~1, group % 2), output.at(row, group | 1, group % 2)}};
  } else {
    return {8 * group + tile::fragment_column(),
            {output.at(row, group, 0), output.at(row, group, 1)}};
  }
}

}  // namespace foveal::gpu::forward::sm80
