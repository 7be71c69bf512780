// A warp's two products. It has a quarter of the channels, in two halves, for all of a tile's rows.
// Keys or channels are the products' 16 rows and heads their 8 columns, so few heads waste nothing.
// Codes are widened to fp16 in registers. Their scales go on the scores and the weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/latent_problem.h"
#include "kernels/latent/params.h"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/storage.cuh"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm80 {

template <class Format, int Rows>
class Products {
 public:
  using Shared = Storage<Format, Rows>;
  static constexpr int kSets = Rows / kRowStep;

  FOVEAL_DEVICE void load_queries(const Params& params, const Piece& piece) {
    const LatentProblem& problem = params.problem;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const int row = set * kRowStep + group();
      const std::uint16_t* const latent = query_row(params, piece, problem.q, row);
      const std::uint16_t* const rope =
          problem.has_rope() ? query_row(params, piece, problem.q_rope, row) : nullptr;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const bool is_rope = slice == kRopeSlice;
        const std::uint16_t* const source = is_rope ? rope : latent;
        const int first = is_rope ? warp() * kSliceChannels : first_channel(slice);
        // A lane's word of a key has four neighbouring codes, or two pairs of 16-bit elements.
        const bool codes = meets_codes(slice);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int channel = first + (codes ? 4 * member() + 2 * i : 2 * member() + 8 * i);
          if (source != nullptr)
            q_[slice][set][i] = *reinterpret_cast<const std::uint32_t*>(source + channel);
        }
      }
    }
  }

  // bf16 queries that meet codes become fp16, at the top of its range.
  FOVEAL_DEVICE void prepare_queries(const LatentProblem& problem, Shared& shared) {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      float factor = problem.scale * kLog2E;
      if (kHasCodes<Format> && problem.q.dtype == BFloat16::kDType) {
        float largest = 0;
#pragma unroll
        for (int i = 0; i < 4 * kSlices; ++i) {
          largest = arch::max(largest,
                              arch::abs(tile::unpack<BFloat16>(q_[i / 4][set][i / 2 % 2], i % 2)));
        }
        const float gain = tile::gain_for(tile::max_over_lanes<4>(largest));
        factor *= tile::inverse_of(gain);
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i) {
          std::uint32_t& pair = q_[i / 2][set][i % 2];
          const float low = tile::unpack<BFloat16>(pair, 0) * gain;
          const float high = tile::unpack<BFloat16>(pair, 1) * gain;
          pair = meets_codes(i / 2) ? arch::pack<Half>(low, high) : arch::pack<BFloat16>(low, high);
        }
      }
      if (member() == 0) shared.score_factors[set * kRowStep + group()][warp()] = factor;
    }
  }

  FOVEAL_DEVICE void score(const LatentProblem& problem, Shared& shared, int step, int stage,
                           int source) const {
    const bool is_half = problem.q.dtype == Half::kDType;
    // Each product waits for the one before it, so both tiles of keys go at once if there is room.
    constexpr int kTiles = kSets <= 2 ? 2 : 1;
#pragma unroll
    for (int first = 0; first < kStepKeys; first += kTiles * kTileKeys) {
      float scores[kTiles][kSets][4] = {};
      const auto each_tile = [&](const auto& function) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) function(i, first + i * kTileKeys);
      };
      const auto add_half = [&](auto& target, int half) {
        each_tile([&](int i, int key) {
          score_half(target[i], lane_row(shared, stage, key), half, is_half);
        });
      };
      const auto scale = [&](auto& target, int half) {
        each_tile([&](int tile_idx, int key) {
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            const float factor = scale_of(shared, step, stage, source, key + group() + 4 * i, half);
#pragma unroll
            for (int j = 0; j < 2 * kSets; ++j) target[tile_idx][j / 2][i + j % 2] *= factor;
          }
        });
      };
      add_half(scores, 0);
      if constexpr (kHasE8m0<Format>) {
        float later[kTiles][kSets][4] = {};
        add_half(later, 1);
        scale(scores, 0);
        scale(later, 1);
        each_tile([&](int tile_idx, int /*key*/) {
#pragma unroll
          for (int i = 0; i < 4 * kSets; ++i)
            scores[tile_idx][i / 4][i % 4] += later[tile_idx][i / 4][i % 4];
        });
      } else {
        add_half(scores, 1);
        if constexpr (kHasCodes<Format> && !kRopeIsCodes) scale(scores, 0);
        if (problem.has_rope())
          each_tile([&](int i, int key) { score_rope(scores[i], shared, stage, key, is_half); });
        if constexpr (kRopeIsCodes) scale(scores, 0);
      }
      each_tile([&](int tile_idx, int key) {
#pragma unroll
        for (int i = 0; i < 4 * kSets; ++i) {
          const int row = i / 4 * kRowStep + 2 * member() + i % 2;
          shared.scores[warp()][row][key + group() + i % 4 / 2 * 8] =
              scores[tile_idx][i / 4][i % 4];
        }
      });
    }
  }

  FOVEAL_DEVICE void add_values(Shared& shared, int step, int stage, int source) {
    rescale(shared);
#pragma unroll
    for (int first_key = 0; first_key < kStepKeys; first_key += kTileKeys) {
      const std::byte* const rows = lane_row(shared, stage, first_key);
      std::uint32_t weights[kSets][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool codes = meets_codes(half * kHalfSlices);
        if (half == 0 || kHasE8m0<Format>) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int key = first_key + 2 * member() + 8 * i;
            const float first_scale = scale_of(shared, step, stage, source, key, half);
            const float next_scale = scale_of(shared, step, stage, source, key + 1, half);
#pragma unroll
            for (int set = 0; set < kSets; ++set) {
              const auto pair =
                  tile::load_vector<2>(shared.scores[0][set * kRowStep + group()] + key);
              const float low = pair.elements[0] * first_scale;
              const float high = pair.elements[1] * next_scale;
              weights[set][i] =
                  codes ? arch::pack<Half>(low, high) : arch::pack<Element>(low, high);
            }
          }
        }
        if (codes) {
          add_codes(weights, rows, half);
        } else {
          add_elements(weights, rows, half);
        }
      }
    }
  }

  // Calls `store(target, channel, low, high)` for each pair of neighbouring channels, times the
  // row's factor.
  template <class Store>
  FOVEAL_DEVICE void store_values(const Shared& shared, const Store& store) const {
#pragma unroll
    for (int i = 0; i < 2 * kSets; ++i) {
      const int row = i / 2 * kRowStep + 2 * member() + i % 2;
      const float factor = shared.row_factors[row];
      void* const target = shared.rows.targets[row];
#pragma unroll
      for (int slice = 0; slice < kValueSlices; ++slice) {
        float low = values_[slice][i / 2][i % 2] * factor;
        float high = values_[slice][i / 2][i % 2 + 2] * factor;
        int channel = 2 * group();
        if (!meets_codes(slice)) {  // the two are 8 channels apart
          const bool is_odd = group() % 2 == 1;
          const float received = arch::shuffle_xor(is_odd ? low : high, 4);
          low = is_odd ? received : low;
          high = is_odd ? high : received;
          channel = is_odd ? group() + 7 : group();
        }
        if (target != nullptr) store(target, first_channel(slice) + channel, low, high);
      }
    }
  }

 private:
  using Element = typename Format::Element;
  using Fragment = std::uint32_t[4];

  // A slice is the 16 channels of one product.
  static constexpr int kSliceChannels = 16;
  static constexpr int kTileKeys = 16;
  static constexpr int kValueSlices = kLatentChannels / kWarps / kSliceChannels;
  static constexpr int kHalfSlices = kValueSlices / 2;
  static constexpr int kRopeSlice = kValueSlices;
  static constexpr int kSlices = kValueSlices + (Format::kRopeBytes > 0 ? 1 : 0);
  static constexpr bool kRopeIsCodes = Format::kFormat == LatentFormat::e4m3;

  [[nodiscard]] FOVEAL_DEVICE int warp() const { return warp_; }
  [[nodiscard]] FOVEAL_DEVICE int group() const { return lane_ / 4; }
  [[nodiscard]] FOVEAL_DEVICE int member() const { return lane_ % 4; }

  [[nodiscard]] FOVEAL_DEVICE int first_channel(int slice) const {
    return (warp() * kValueSlices + slice) * kSliceChannels;
  }

  [[nodiscard]] FOVEAL_DEVICE bool meets_codes(int slice) const {
    if (slice == kRopeSlice) return kRopeIsCodes;
    if (kHasE8m0<Format>) return slice < kHalfSlices || warp() < kWarps - 1;
    return kHasCodes<Format>;
  }

  // What this lane gives `load_matrices`, for 16 keys and the first 32 bytes of their rows.
  FOVEAL_DEVICE const std::byte* lane_row(const Shared& shared, int stage, int first_key) const {
    return shared.stages[stage][first_key + lane_ % kTileKeys] + lane_ / kTileKeys * 16;
  }

  // Of a slice that has 16-bit elements.
  [[nodiscard]] FOVEAL_DEVICE int offset_of(int slice) const {
    return 2 * first_channel(slice) - (kHasE8m0<Format> ? layout_of(Format::kFormat).codes : 0);
  }

  FOVEAL_DEVICE float scale_of(const Shared& shared, int step, int stage, int source, int key,
                               int half) const {
    if constexpr (kHasE8m0<Format>) {
      const auto* const bytes =
          reinterpret_cast<const std::uint8_t*>(&shared.e8m0_scales[step % kRingSteps][key]);
      const float scale = arch::float_from_bits(std::uint32_t{bytes[2 * warp() + half]} << 23);
      return meets_codes(half * kHalfSlices) ? scale : 1;
    } else if constexpr (Format::kFormat == LatentFormat::bytes_656) {
      return reinterpret_cast<const float*>(shared.stages[stage][key] + kLatentChannels)[warp()];
    } else if constexpr (kHasCodes<Format>) {
      return shared.cache_scales[source];
    } else {
      return 1;
    }
  }

  template <class T>
  FOVEAL_DEVICE void multiply(float (&scores)[kSets][4], const Fragment& keys, int slice) const {
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      arch::mma<T>(scores[set], keys, q_[slice][set][0], q_[slice][set][1]);
  }

  FOVEAL_DEVICE void score_codes(float (&scores)[kSets][4], std::uint32_t top, std::uint32_t bottom,
                                 int slice) const {
    Fragment keys;
    tile::dequantize<E4M3, 0x3210>(top, keys[0], keys[2]);
    tile::dequantize<E4M3, 0x3210>(bottom, keys[1], keys[3]);
    multiply<Half>(scores, keys, slice);
  }

  // A packed row's bf16 channels become fp16 if the queries are, since those would lose bits.
  FOVEAL_DEVICE void score_elements(float (&scores)[kSets][4], const std::byte* address, int slice,
                                    bool is_half) const {
    Fragment keys;
    arch::load_matrices(keys, address);
    if (kHasCodes<Format> && is_half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        keys[i] = arch::pack<Half>(tile::unpack<BFloat16>(keys[i], 0),
                                   tile::unpack<BFloat16>(keys[i], 1));
      }
      multiply<Half>(scores, keys, slice);
    } else {
      multiply<Element>(scores, keys, slice);
    }
  }

  FOVEAL_DEVICE void score_half(float (&scores)[kSets][4], const std::byte* rows, int half,
                                bool is_half) const {
    const int first = half * kHalfSlices;
    if (meets_codes(first)) {
#pragma unroll
      for (int slice = first; slice < first + kHalfSlices; slice += 2) {
        Fragment words;
        arch::load_matrices(words, rows + first_channel(slice));
        score_codes(scores, words[0], words[1], slice);
        score_codes(scores, words[2], words[3], slice + 1);
      }
    } else {
#pragma unroll
      for (int slice = first; slice < first + kHalfSlices; ++slice)
        score_elements(scores, rows + offset_of(slice), slice, is_half);
    }
  }

  FOVEAL_DEVICE void score_rope(float (&scores)[kSets][4], const Shared& shared, int stage,
                                int first_key, bool is_half) const {
    const int offset = Format::kRopeOffset + warp() * (Format::kRopeBytes / kWarps);
    if constexpr (kRopeIsCodes) {
      const auto word = [&](int key) {
        return reinterpret_cast<const std::uint32_t*>(shared.stages[stage][key] + offset)[member()];
      };
      score_codes(scores, word(first_key + group()), word(first_key + group() + 8), kRopeSlice);
    } else {
      score_elements(scores, lane_row(shared, stage, first_key) + offset, kRopeSlice, is_half);
    }
  }

  FOVEAL_DEVICE void rescale(const Shared& shared) {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const auto factors = tile::load_vector<2>(shared.row_factors + set * kRowStep + 2 * member());
      if (!arch::any_lane(factors.elements[0] != 1 || factors.elements[1] != 1)) continue;
#pragma unroll
      for (int i = 0; i < 4 * kValueSlices; ++i)
        values_[i / 4][set][i % 4] *= factors.elements[i % 2];
    }
  }

  template <class T>
  FOVEAL_DEVICE void add(const Fragment& channels, const std::uint32_t (&weights)[kSets][2],
                         int slice) {
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      arch::mma<T>(values_[slice][set], channels, weights[set][0], weights[set][1]);
  }

  // A word has two channels of two keys. They become rows `group` and `group` + 8 of the product.
  FOVEAL_DEVICE void add_codes(const std::uint32_t (&weights)[kSets][2], const std::byte* rows,
                               int half) {
#pragma unroll
    for (int slice = half * kHalfSlices; slice < (half + 1) * kHalfSlices; slice += 2) {
      Fragment words;
      arch::load_transposed_matrices(words, rows + first_channel(slice));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Fragment channels;
        tile::dequantize<E4M3, 0x3120>(words[2 * i], channels[0], channels[1]);
        tile::dequantize<E4M3, 0x3120>(words[2 * i + 1], channels[2], channels[3]);
        add<Half>(channels, weights, slice + i);
      }
    }
  }

  FOVEAL_DEVICE void add_elements(const std::uint32_t (&weights)[kSets][2], const std::byte* rows,
                                  int half) {
#pragma unroll
    for (int slice = half * kHalfSlices; slice < (half + 1) * kHalfSlices; ++slice) {
      Fragment words;
      arch::load_transposed_matrices(words, rows + offset_of(slice));
      const Fragment channels{words[0], words[2], words[1], words[3]};
      add<Element>(channels, weights, slice);
    }
  }

  int warp_ = tile::warp_index();
  int lane_ = tile::lane_index();
  std::uint32_t q_[kSlices][kSets][2] = {};
  float values_[kValueSlices][kSets][4] = {};
};

}  // namespace foveal::gpu::latent::sm80
