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

// 1 / sqrt(head_dim), as a sum of two positive numbers. For every 16-bit number and every head size
// that we take, the product rounds to 16 bits as the fp32 quotient does. With one number it does
// not, in fp16.
struct ScoreScale {
  float high;
  float low;

  [[nodiscard]] FOVEAL_DEVICE float operator()(float dot) const {
    return arch::fma(dot, high, dot * low);
  }
};

// A warp takes every `stride`-th step of kStepKeys keys.
struct Steps {
  int first;
  int stride;
  int end;
};

// Each points to this lane's first chunk; see means.h.
template <int Count>
FOVEAL_DEVICE void load_chunks(arch::Bytes16 (&chunks)[Count], const arch::Bytes16* first) {
#pragma unroll
  for (int i = 0; i < Count; ++i) chunks[i] = first[i * tile::kWarpThreads];
}

// Stores the rounded scores, and gives the largest that this thread saw in each of its rows.
// Channels are summed in the order of their chunks, which is the same for q and k.
template <class T, int Dim>
FOVEAL_DEVICE void score_keys(const ScoreRows& scores, float (&maxima)[kThreadRows],
                              const arch::Bytes16* q, const arch::Bytes16* k,
                              const std::uint16_t* empty_keys, ScoreScale scale, Steps steps) {
  constexpr int kLoads = Dim / 32;  // for 8 tiles
  constexpr int kGroupChunks = kLoads * tile::kWarpThreads;
  const std::uint32_t hidden = tile::hidden_bias<T>().bits * 0x10001U;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) maxima[row] = -kInfinity;
  if (steps.first >= steps.end) return;

  arch::Bytes16 queries[kThreadRows][kLoads];
  arch::Bytes16 keys[2][kLoads];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    load_chunks(keys[half], k + (2 * steps.first + half) * kGroupChunks);
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) load_chunks(queries[row], q + row * kGroupChunks);

#pragma unroll 1
  for (int step = steps.first; step < steps.end; step += steps.stride) {
    ScoreRows::StepWords rounded[kThreadRows];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto empty = *reinterpret_cast<const std::uint32_t*>(
          empty_keys + (step * kStepKeys + 8 * half + tile::fragment_column()));
      float dots[2 * kThreadRows] = {};
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        const auto word = [&](const arch::Bytes16(&chunks)[kLoads], int side) {
          return chunks[i / 2].words[i % 2 * 2 + side];
        };
#pragma unroll
        for (int row = 0; row < kThreadRows; row += 2) {
          const std::uint32_t left[4] = {word(queries[row], 0), word(queries[row + 1], 0),
                                         word(queries[row], 1), word(queries[row + 1], 1)};
          arch::mma<T>(&dots[2 * row], left, word(keys[half], 0), word(keys[half], 1));
        }
      }
      if (const int next = step + steps.stride; next < steps.end)
        load_chunks(keys[half], k + (2 * next + half) * kGroupChunks);
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const std::uint32_t dot = arch::pack<T>(dots[2 * row], dots[2 * row + 1]);
        const std::uint32_t pair = arch::choose_bits(
            empty, hidden,
            arch::pack<T>(scale(tile::unpack<T>(dot, 0)), scale(tile::unpack<T>(dot, 1))));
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
    load(values_, steps.first);
  }

  FOVEAL_DEVICE void weigh(PartialOutput& output, const ScoreRows& scores,
                           const float (&maxima)[kThreadRows]) {
#pragma unroll 1
    for (int step = steps_.first; step < steps_.end; step += steps_.stride) {
      // The tensor cores want a channel of two keys in each word.
      std::uint32_t right[kChunkChannels][2];
#pragma unroll
      for (int i = 0; i < 2 * kChunkChannels; ++i) {
        const int channel = i / 2;
        const int half = i % 2;
        right[channel][half] = arch::permute_bytes(values_[2 * half].words[channel / 2],
                                                   values_[2 * half + 1].words[channel / 2],
                                                   channel % 2 == 0 ? 0x5410 : 0x7632);
      }
      load(values_, step + steps_.stride);

#pragma unroll
      for (int first_row = 0; first_row < kThreadRows; first_row += 2) {
        std::uint32_t weights[4];
#pragma unroll
        for (int row = first_row; row < first_row + 2; ++row) {
          const ScoreRows::StepWords pairs = scores.of_step(row, step);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto weight = [&](int side) {
              return arch::exp2((tile::unpack<T>(pairs.elements[half], side) - maxima[row]) *
                                kLog2E);
            };
            const float pair[2] = {weight(0), weight(1)};
            output.weight_sums[row] += pair[0] + pair[1];
            weights[2 * half + row % 2] = arch::pack<T>(pair[0], pair[1]);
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
  FOVEAL_DEVICE void load(arch::Bytes16 (&chunks)[4], int step) const {
    if (step < steps_.end) load_chunks(chunks, v_ + step * (kStepKeys * Dim / kChunkChannels));
  }

  const arch::Bytes16* v_;
  Steps steps_;
  arch::Bytes16 values_[4] = {};
};

}  // namespace foveal::gpu::video
