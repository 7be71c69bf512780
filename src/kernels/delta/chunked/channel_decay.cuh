// Prepares a chunk's tiles and products when each channel has its own decay (KDA). One warp does
// it.
//
// A product needs e^(G_i - G_j) split into a factor for i and one for j. Both are taken against a
// constant, which serves until a channel has decayed by 2^-208 within the chunk. Tokens from there
// on are steep, and get their products by halving, which costs more. Either way, no later gate has
// a part in a token's bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "kernels/delta/chunked/halving.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

// The two factors stay within 2^+-kAnchor, which leaves 2^23 for q and k themselves.
inline constexpr float kAnchor = 104;

template <class Shared, Use For>
class ChannelDecay {
 public:
  FOVEAL_DEVICE ChannelDecay(Shared& shared, int slot, int tokens)
      : shared_(shared), tiles_(shared.tiles[slot]), factors_(shared.factors[slot]) {
    if (tokens == kChunkTokens) return;
    real_[0] = gate_weights([&](int, int t) { return t < tokens; });
    real_[1] = gate_weights([&](int, int t) { return 8 + t < tokens; });
  }

  // `rate` is exp(A_log).
  FOVEAL_DEVICE ChunkProducts prepare(const DeltaProblem& problem, float rate) {
    const bool steep = activate_gates(problem, rate);
    arch::sync_warp();
    const auto with_type = [&]<class T>(T) {
      if (steep) [[unlikely]]
        return decay_steep_tiles<T>();
      return decay_tiles<T, false>();
    };
    return problem.q.dtype == DType::float16 ? with_type(Half{}) : with_type(BFloat16{});
  }

 private:
  static constexpr int kSteps = Shared::kKeyDim / 16;

  // Of 64 channels a thread has every eighth, and of each of those four tokens.
  static constexpr int kPanelSteps = 4;
  using Gates = tile::Accumulator<16 * kPanelSteps>;

  template <class Gate>
  FOVEAL_DEVICE void load_narrow_gates(Gates& gates, tile::FragmentPlace place, int panel) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      Fragment words;
      arch::load_transposed_matrices(words, place.in(gate_panel(panel), 0, step));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        gates.values[8 * step + i] = tile::unpack<Gate>(words[i / 2], i % 2);
    }
  }

  FOVEAL_DEVICE auto& gate_panel(int panel) {
    using Panel = tile::SharedTile<BFloat16, kChunkTokens, 16 * kPanelSteps>;
    return reinterpret_cast<Panel*>(tiles_.end_keys)[panel];
  }

  // Which eighth of the 64 channels value `i` is in.
  static constexpr int channel_group(int i) { return i / 8 * 2 + i / 2 % 2; }

  FOVEAL_DEVICE void load_wide_gates(Gates& gates, int panel) {
    const int first_token = tile::fragment_column();
    const int channel = tile::fragment_row(0);
#pragma unroll
    for (int i = 0; i < Gates::kValues; ++i) {
      const int group = channel_group(i);
      const arch::Bytes16* const chunk =
          tiles_.wide_gates.chunk(first_token + i % 2, group % 4 * 2 + channel / 4) +
          ((2 * panel + group / 4) * kChunkTokens + i / 4 % 2 * 8) * tile::kPanelChunks;
      gates.values[i] = arch::float_from_bits(chunk->words[channel % 4]);
    }
    arch::sync_warp();  // before any lane overwrites them
  }

  // Leaves the log decays, transposed, where 16-bit gates arrive, and fills in the factors that
  // come from their sums over the chunk. Returns whether any token may be steep.
  FOVEAL_DEVICE bool activate_gates(const DeltaProblem& problem, float rate) {
    const auto place = tile::FragmentPlace::rows_first();
    const int lane = tile::lane_index();
    const int own_half = lane / 2 % 2;
    const int own_column = lane % 2 * 8 + lane / tile::kRowLanes;
    const float input_scale = gate_input_scale(problem.gate, rate);
    float least = 0;
    // The loops stay rolled: eight warps at different places in long code would thrash its cache.
#pragma unroll 1
    for (int panel = 0; panel < kSteps / kPanelSteps; ++panel) {
      const Four biases[]{shared_.gate_bias[2 * panel][lane / tile::kRowLanes],
                          shared_.gate_bias[2 * panel + 1][lane / tile::kRowLanes]};
      Gates gates;
      if (problem.g.dtype == DType::bfloat16) {
        load_narrow_gates<BFloat16>(gates, place, panel);
      } else if (problem.g.dtype == DType::float16) {
        load_narrow_gates<Half>(gates, place, panel);
      } else {
        load_wide_gates(gates, panel);
      }
#pragma unroll
      for (int i = 0; i < Gates::kValues; ++i) {
        const int group = channel_group(i);
        gates.values[i] =
            arch::fma(gates.values[i], input_scale, biases[group / 4].elements[group % 4]);
      }
      const auto packed = activate(gates, problem.gate, rate);

      float sums[kPanelSteps][4]{};
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step) {
        arch::mma<Half>(sums[step], packed.steps[step], real_[0], real_[1]);
        arch::store_matrices(place.in(gate_panel(panel), 0, step), packed.steps[step]);
      }
      const auto own = [&](int step) { return lane % 2 == 0 ? sums[step][0] : sums[step][2]; };
#pragma unroll
      for (int first = 0; first < kPanelSteps; first += 2) {
        const float total = own_half == 0 ? own(first) : own(first + 1);
        const int step = kPanelSteps * panel + first + own_half;
        factors_.decay[step].at(own_column) = arch::exp2(total);
        factors_.anchor_to_end[step].at(own_column) = arch::exp2(total + kAnchor);
        least = std::min(least, total);
      }
    }
    return arch::any_lane(least < 1 - 2 * kAnchor);
  }

  // For the sums from the chunk's start through each token, and from the next token to its end.
  struct Weights {
    Fragment from_start;
    Fragment to_end;
  };

  [[nodiscard]] FOVEAL_DEVICE Weights weights() const {
    const std::uint32_t through = gate_weights([](int i, int t) { return t <= i; });
    return {{real_[0] & through, real_[0], 0, real_[1] & through},
            {real_[0] & ~through, 0, real_[1], real_[1] & ~through}};
  }

  FOVEAL_DEVICE static TokenMatrix sum(const Fragment& weights, const Fragment& gates,
                                       float start) {
    TokenMatrix sums{};
    sums.update([&](float) { return start; });
#pragma unroll
    for (int group = 0; group < 2; ++group)
      arch::mma<Half>(sums.values + 4 * group, weights, gates[2 * group], gates[2 * group + 1]);
    return sums;
  }

  FOVEAL_DEVICE Channels load_channels(tile::FragmentPlace place, int step) {
    Channels channels{};
    arch::load_matrices(channels.gates, place.in(tiles_.end_keys[0], 0, step));
    arch::load_matrices(channels.keys, place.in(tiles_.readers, kKeyRow, step));
    if constexpr (For != Use::map)
      arch::load_matrices(channels.queries, place.in(tiles_.readers, kQueryRow, step));
    return channels;
  }

  template <class T>
  FOVEAL_DEVICE ChunkProducts decay_steep_tiles() {
    const auto place = tile::FragmentPlace::columns_first();
    const Weights all = weights();
    HalvedProducts<T> halved;
    float deepest[tile::kThreadRows]{};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const Channels channels = load_channels(place, step);
      halved.add(channels);
      const TokenMatrix sums = sum(all.from_start, channels.gates, 0);
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i)
        deepest[i / 2 % 2] = arch::max(deepest[i / 2 % 2], -sums.values[i]);
    }
    ChunkProducts steep;
    halved.store(steep.query_key, steep.key_key);
    bool is_steep[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row)
      is_steep[row] = tile::max_over_lanes<tile::kRowLanes>(deepest[row]) > 2 * kAnchor;

    ChunkProducts products = decay_tiles<T, true>();
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i) {
      if (!is_steep[i / 2 % 2]) continue;
      products.query_key.values[i] = steep.query_key.values[i];
      products.key_key.values[i] = steep.key_key.values[i];
    }
    return products;
  }

  // Also puts q and k under their decays in place of the raw ones, and the end keys over the gates.
  template <class T, bool Steep>
  FOVEAL_DEVICE ChunkProducts decay_tiles() {
    const auto place = tile::FragmentPlace::columns_first();
    const int row_lane = tile::lane_index() % tile::kRowLanes;
    const Weights all = weights();
    ChunkProducts products;
#pragma unroll(Steep ? 1 : 2)
    for (int step = 0; step < kSteps; ++step) {
      const auto [queries, keys, gates] = load_channels(place, step);
      const Four anchor_to_end = factors_.anchor_to_end[step].by_lane[row_lane];
      const TokenMatrix exponent = sum(all.from_start, gates, kAnchor);
      TokenMatrix end_keys = Steep ? sum(all.to_end, gates, 0) : TokenMatrix{};
      TokenMatrix later_query;
      TokenMatrix later_key;
      TokenMatrix earlier_key;
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i) {
        const int row = i / 2 % 2;
        const float query = tile::unpack<T>(queries[i / 2], i % 2);
        const float key = tile::unpack<T>(keys[i / 2], i % 2);
        products.query_squares[row] = arch::fma(query, query, products.query_squares[row]);
        products.key_squares[row] = arch::fma(key, key, products.key_squares[row]);
        const float since_start = arch::exp2(exponent.values[i]);
        later_query.values[i] = query * since_start;
        later_key.values[i] = key * since_start;
        earlier_key.values[i] = key * arch::exp2(-exponent.values[i]);
        end_keys.values[i] =
            Steep ? key * arch::exp2(end_keys.values[i])
                  : earlier_key.values[i] * anchor_to_end.elements[i / 4 * 2 + i % 2];
      }
      const auto earlier = rounded(earlier_key);
      if constexpr (For != Use::map) {
        add_and_store(products.query_key, later_query, earlier.steps[0],
                      place.in(tiles_.readers, kQueryRow, step));
      }
      add_and_store(products.key_key, later_key, earlier.steps[0],
                    place.in(tiles_.readers, kKeyRow, step));
      store_end_keys(place, step, end_keys);
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      products.key_squares[row] = tile::sum_over_lanes<tile::kRowLanes>(products.key_squares[row]);
      products.query_squares[row] =
          For == Use::map ? 0 : tile::sum_over_lanes<tile::kRowLanes>(products.query_squares[row]);
    }
    return products;
  }

  // Taking the anchor out of the rounded rows is exact.
  FOVEAL_DEVICE static void add_and_store(TokenMatrix& product, const TokenMatrix& later,
                                          const Fragment& earlier, void* address) {
    static_assert(kAnchor == 104);
    auto rows = rounded(later);
    add_products<BFloat16>(product, rows.steps[0], earlier);
#pragma unroll
    for (std::uint32_t& word : rows.steps[0])
      word = arch::multiply_pairs<BFloat16>(word, arch::pack<BFloat16>(0x1p-104F, 0x1p-104F));
    arch::store_matrices(address, rows.steps[0]);
  }

  FOVEAL_DEVICE void store_end_keys(tile::FragmentPlace place, int step, TokenMatrix keys) {
    const auto coarse = rounded(keys);
    arch::store_matrices(place.in(tiles_.end_keys[0], 0, step), coarse.steps[0]);
    if constexpr (For != Use::reverse) {
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i)
        keys.values[i] -= tile::unpack<BFloat16>(coarse.steps[0][i / 2], i % 2);
      arch::store_matrices(place.in(tiles_.end_keys[1], 0, step), rounded(keys).steps[0]);
    }
  }

  Shared& shared_;
  typename Shared::Tiles& tiles_;
  typename Shared::Factors& factors_;
  // The weights of this thread's gates in each half of the chunk. Tokens past the end do not decay.
  std::uint32_t real_[2]{arch::pack<Half>(1 / kGateUnit, 1 / kGateUnit),
                         arch::pack<Half>(1 / kGateUnit, 1 / kGateUnit)};
};

}  // namespace foveal::gpu::delta::chunked
