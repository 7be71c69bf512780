// The products of the coarse kernel, for kItemRows query tiles of one head.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/video/means.h"
#include "kernels/video/score_rows.cuh"
#include "tile/fragments.cuh"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::video {

inline constexpr int kThreadRows = kItemRows / 8;
inline constexpr int kPartChannels = 64;

// A warp takes every `stride`-th step of kStepKeys keys.
struct Steps {
  int first;
  int stride;
  int end;
};

// `first` is this lane's first chunk; see means.h.
template <int Count>
FOVEAL_DEVICE void load_chunks(arch::Bytes16 (&chunks)[Count], const arch::Bytes16* first) {
#pragma unroll
  for (int i = 0; i < Count; ++i) chunks[i] = first[i * tile::kWarpThreads];
}

// Stores the scores, and gives the largest that this thread saw in each of its rows.
// `pair_of(row, dot, next_dot)` gives two scores as a word.
template <class T, int Dim, class PairOf>
FOVEAL_DEVICE void score_keys(const ScoreRows& scores, float (&maxima)[kThreadRows],
                              const arch::Bytes16* q, const arch::Bytes16* k,
                              const std::uint16_t* empty_keys, Steps steps, const PairOf& pair_of) {
  constexpr int kLoads = Dim / 32;  // for 8 tiles
  const std::uint32_t hidden = tile::hidden_bias<T>().bits * 0x10001U;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) maxima[row] = -kInfinity;
  if (steps.first >= steps.end) return;

  // Each half of a step's keys is loaded a step ahead.
  arch::Bytes16 keys[2][kLoads];
  std::uint32_t empty_pairs[2];
  const auto load_half = [&](int step, int half) {
    const int group = 2 * step + half;
    empty_pairs[half] =
        reinterpret_cast<const std::uint32_t*>(empty_keys + tile::fragment_column())[4 * group];
    load_chunks(keys[half], k + group * kLoads * tile::kWarpThreads);
  };
  load_half(steps.first, 0);
  load_half(steps.first, 1);
  arch::Bytes16 queries[kThreadRows * kLoads];
  load_chunks(queries, q);

#pragma unroll 1
  for (int step = steps.first; step < steps.end; step += steps.stride) {
    ScoreRows::StepWords rounded[kThreadRows];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float dots[2 * kThreadRows] = {};
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        const std::uint32_t* const right = keys[half][i / 2].words + i % 2 * 2;
#pragma unroll
        for (int row = 0; row < kThreadRows; row += 2)
          arch::mma<T>(&dots[2 * row], queries[row * kLoads + i].words, right[0], right[1]);
      }
      const std::uint32_t empty = empty_pairs[half];
      if (step + steps.stride < steps.end) load_half(step + steps.stride, half);
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const std::uint32_t pair =
            arch::choose_bits(empty, hidden, pair_of(row, dots[2 * row], dots[2 * row + 1]));
        rounded[row].elements[half] = pair;
        maxima[row] =
            arch::max(maxima[row], arch::max(tile::unpack<T>(pair, 0), tile::unpack<T>(pair, 1)));
      }
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) scores.of_step(row, step) = rounded[row];
  }
}

// A warp's share of the weighted sum: some keys, and kPartChannels channels.
struct PartialOutput {
  float values[kThreadRows / 2][kChunkChannels][4] = {};
  float weight_sums[kThreadRows] = {};  // over this thread's keys

  // A thread has 16 neighbouring channels of each of its rows.
  [[nodiscard]] FOVEAL_DEVICE float at(int row, int channel) const {
    return values[row / 2][channel % kChunkChannels][row % 2 * 2 + channel / kChunkChannels];
  }
};

template <class T, int Dim>
class ValueWeigher {
 public:
  // The first loads need no scores, so they start at once.
  FOVEAL_DEVICE ValueWeigher(const arch::Bytes16* v, Steps steps) : v_(v), steps_(steps) {
    load(steps.first);
  }

  // A row's scores and its maximum count in its `units`.
  FOVEAL_DEVICE void weigh(PartialOutput& output, const ScoreRows& scores,
                           const float (&maxima)[kThreadRows], const float (&units)[kThreadRows]) {
#pragma unroll 1
    for (int step = steps_.first; step < steps_.end; step += steps_.stride) {
      std::uint32_t right[kChunkChannels][2];
      pair_keys(right);
      load(step + steps_.stride);
#pragma unroll
      for (int first_row = 0; first_row < kThreadRows; first_row += 2) {
        std::uint32_t weights[4];
#pragma unroll
        for (int row = first_row; row < first_row + 2; ++row) {
          const ScoreRows::StepWords pairs = scores.of_step(row, step);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            weights[2 * half + row % 2] = weigh_pair(pairs.elements[half], maxima[row],
                                                     units[row] * kLog2E, output.weight_sums[row]);
          }
        }
#pragma unroll
        for (int channel = 0; channel < kChunkChannels; ++channel) {
          arch::mma<T>(output.values[first_row / 2][channel], weights, right[channel][0],
                       right[channel][1]);
        }
      }
    }
  }

 private:
  // The sum is of the rounded weights, so that what all values share comes out exactly.
  FOVEAL_DEVICE static std::uint32_t weigh_pair(std::uint32_t scores, float maximum,
                                                float to_base_2, float& sum) {
    const std::uint32_t weights =
        arch::pack<T>(arch::exp2((tile::unpack<T>(scores, 0) - maximum) * to_base_2),
                      arch::exp2((tile::unpack<T>(scores, 1) - maximum) * to_base_2));
    sum += tile::unpack<T>(weights, 0) + tile::unpack<T>(weights, 1);
    return weights;
  }

  FOVEAL_DEVICE void load(int step) {
    if (step < steps_.end) load_chunks(loaded_, v_ + step * (kStepKeys * Dim / kChunkChannels));
  }

  // The tensor cores want one channel of two keys in each word.
  FOVEAL_DEVICE void pair_keys(std::uint32_t (&right)[kChunkChannels][2]) const {
#pragma unroll
    for (int i = 0; i < 2 * kChunkChannels; ++i) {
      const int channel = i / 2;
      const int half = i % 2;
      right[channel][half] = arch::permute_bytes(loaded_[2 * half].words[channel / 2],
                                                 loaded_[2 * half + 1].words[channel / 2],
                                                 channel % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  const arch::Bytes16* v_;
  Steps steps_;
  arch::Bytes16 loaded_[4] = {};
};

}  // namespace foveal::gpu::video
