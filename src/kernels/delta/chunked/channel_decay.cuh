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
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/halving.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

// In base 2. It only keeps gates finite: its decay is 0.
inline constexpr float kGateFloor = -1000;
// The two factors stay within 2^+-kAnchor, which leaves 2^23 for q and k themselves.
inline constexpr float kAnchor = 104;

// What the activation multiplies g + dt_bias by first.
FOVEAL_DEVICE float gate_input_scale(const DeltaGate& gate, float rate) {
  if (gate.kind == DecayKind::softplus) return kLog2E;
  return gate.kind == DecayKind::bounded ? -kLog2E * rate : kLog2E * kGateUnit;
}

// log2(1 + 2^x), to a relative 4e-4 at any x: as fine as fp16, and cheaper than `softplus`.
FOVEAL_DEVICE float softplus2(float x) {
  const float small = arch::exp2(-arch::abs(x));
  float ratio = arch::fma(small, -0.1072553F, 0.3664827F);
  ratio = arch::fma(ratio, small, -0.7017486F);
  ratio = arch::fma(ratio, small, 1.4421283F);
  return arch::fma(ratio, small, arch::max(x, 0));
}

// As `SharedTile::fragment`, for a loop over steps: only a XOR and a panel change with the step.
class LaneAddress {
 public:
  FOVEAL_DEVICE explicit LaneAddress(int row)
      : first_bytes_(row * tile::kPanelBytes +
                     ((tile::lane_index() / 16) ^ (row % tile::kSwizzleRows)) * tile::kChunkBytes) {
  }

  template <class Tile>
  FOVEAL_DEVICE arch::Bytes16* in(Tile& tile, unsigned step) const {
    constexpr unsigned kPanelSteps = tile::kPanelChunks / 2;
    auto* const panel = reinterpret_cast<char*>(tile.panel_row(step / kPanelSteps, 0));
    const unsigned bytes = first_bytes_ ^ (step % kPanelSteps * 2 * tile::kChunkBytes);
    return reinterpret_cast<arch::Bytes16*>(panel + bytes);
  }

 private:
  unsigned first_bytes_;
};

template <class Shared>
class ChannelDecay {
 public:
  FOVEAL_DEVICE ChannelDecay(Shared& shared, int slot)
      : shared_(shared), tiles_(shared.tiles[slot]), factors_(shared.factors[slot]) {}

  // `rate` is exp(A_log).
  FOVEAL_DEVICE ChunkProducts prepare(const DeltaProblem& problem, float rate, int tokens) {
    // The loops stay rolled: eight warps at different places in long code would thrash its cache.
    float least = 0;
#pragma unroll 1
    for (int panel = 0; panel < kSteps / 2; ++panel)
      least = std::min(least, activate_gates(problem, rate, panel));
    arch::sync_warp();

    const Weights weights(tokens);
    SteepRows steep;
    if (arch::any_lane(least < 1 - 2 * kAnchor)) [[unlikely]]
      find_steep_rows(steep, weights);
    ChunkProducts products = decay_tiles(weights);
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i) {
      if (!steep.rows[i / 2 % 2]) continue;
      products.query_key.values[i] = steep.query_key.values[i];
      products.key_key.values[i] = steep.key_key.values[i];
    }
    return products;
  }

 private:
  using T = typename Shared::Element;
  static constexpr int kSteps = Shared::kKeyDim / 16;
  static constexpr int kKeysBelow = kChunkTokens * tile::kPanelChunks;  // the queries, in `readers`

  // Gates are the right operand of their sum, so of 32 channels a thread has every eighth, and of
  // each of those four tokens.
  using Gates = tile::Accumulator<32>;

  template <class Gate>
  FOVEAL_DEVICE void load_narrow_gates(Gates& gates, int panel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment words;
      arch::load_transposed_matrices(words, address_.in(tiles_.end_keys[0], 2 * panel + half));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        gates.values[8 * half + i] = tile::unpack<Gate>(words[i / 2], i % 2);
    }
  }

  FOVEAL_DEVICE void load_wide_gates(Gates& gates, int panel) {
    const int first_token = tile::fragment_column();
    const int channel = tile::fragment_row(0);
#pragma unroll
    for (int i = 0; i < Gates::kValues; ++i) {
      const arch::Bytes16* const chunk = tiles_.wide_gates.chunk(
          first_token + i % 4 / 2 * 8 + i % 2, 8 * panel + i / 4 * 2 + channel / 4);
      gates.values[i] = arch::float_from_bits(chunk->words[channel % 4]);
    }
    arch::sync_warp();  // before any lane overwrites them
  }

  // Leaves 32 channels' log decays, in base 2 and times kGateUnit, where 16-bit gates arrive.
  // Returns the least of their sums over the chunk, of this thread's channels.
  FOVEAL_DEVICE float activate_gates(const DeltaProblem& problem, float rate, int panel) {
    Gates gates;
    if (problem.g.dtype == DType::bfloat16) {
      load_narrow_gates<BFloat16>(gates, panel);
    } else if (problem.g.dtype == DType::float16) {
      load_narrow_gates<Half>(gates, panel);
    } else {
      load_wide_gates(gates, panel);
    }

    const DeltaGate& gate = problem.gate;
    const float input_scale = gate_input_scale(gate, rate);
    const Four bias = shared_.gate_bias[panel][tile::fragment_row(0)];
#pragma unroll
    for (int i = 0; i < Gates::kValues; ++i)
      gates.values[i] = arch::fma(gates.values[i], input_scale, bias.elements[i / 4]);
    if (gate.kind == DecayKind::softplus) {
      gates.update([scale = -kGateUnit * rate](float x) { return scale * softplus2(x); });
    } else if (gate.kind == DecayKind::bounded) {
      gates.update([scale = kGateUnit * kLog2E * gate.lower_bound](float x) {
        return scale * arch::reciprocal(1 + arch::exp2(x));
      });
    }

    const std::uint32_t floor = arch::pack<Half>(kGateFloor * kGateUnit, kGateFloor * kGateUnit);
    tile::Operand<Half, 32> packed;
    packed.round(gates);
    const std::uint32_t all = arch::pack<Half>(1 / kGateUnit, 1 / kGateUnit);
    float least = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packed.steps[half][i] = arch::max_halves(packed.steps[half][i], floor);
      arch::store_matrices(address_.in(tiles_.end_keys[0], 2 * panel + half), packed.steps[half]);
      float sums[4]{};
      arch::mma<Half>(sums,
                      {packed.steps[half][0], packed.steps[half][2], packed.steps[half][1],
                       packed.steps[half][3]},
                      all, all);
      least = std::min({least, sums[0], sums[2]});
    }
    return least;
  }

  // For the sums from the chunk's start through each token, and from the next token to its end.
  // Tokens past the end do not decay. Nothing follows the last row, so that gets the whole sum.
  struct Weights {
    Fragment from_start;
    Fragment to_end;

    FOVEAL_DEVICE explicit Weights(int tokens) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto weights = [&](const auto& counts) {
          return gate_weights([&](int i, int t) {
            const int gate = word / 2 * 8 + t;
            return gate < tokens && counts(word % 2 * 8 + i, gate);
          });
        };
        from_start[word] = weights([](int i, int t) { return t <= i; });
        to_end[word] = weights([](int i, int t) { return t > i || i == kChunkTokens - 1; });
      }
    }
  };

  FOVEAL_DEVICE static TokenMatrix sum(const Fragment& weights, const Fragment& gates,
                                       float start) {
    TokenMatrix sums{};
    sums.update([&](float) { return start; });
#pragma unroll
    for (int group = 0; group < 2; ++group)
      arch::mma<Half>(sums.values + 4 * group, weights, gates[2 * group], gates[2 * group + 1]);
    return sums;
  }

  FOVEAL_DEVICE Channels load_channels(int step) {
    Channels channels;
    arch::load_matrices(channels.gates, address_.in(tiles_.end_keys[0], step));
    arch::load_matrices(channels.queries, address_.in(tiles_.readers, step));
    arch::load_matrices(channels.keys, address_.in(tiles_.readers, step) + kKeysBelow);
    return channels;
  }

  struct SteepRows {
    bool rows[tile::kThreadRows]{};
    TokenMatrix query_key{};
    TokenMatrix key_key{};
  };

  FOVEAL_DEVICE void find_steep_rows(SteepRows& steep, const Weights& weights) {
    HalvedProducts<T> products;
    float deepest[tile::kThreadRows]{};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const Channels channels = load_channels(step);
      products.add(channels);
      const TokenMatrix sums = sum(weights.from_start, channels.gates, 0);
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i)
        deepest[i / 2 % 2] = arch::max(deepest[i / 2 % 2], -sums.values[i]);
    }
    products.store(steep.query_key, steep.key_key);
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row)
      steep.rows[row] = tile::max_over_lanes<tile::kRowLanes>(deepest[row]) > 2 * kAnchor;
  }

  // Also puts q and k under their decays in place of the raw ones, and the end keys over the gates.
  FOVEAL_DEVICE ChunkProducts decay_tiles(const Weights& weights) {
    const bool has_last_row = lane_ >= tile::kWarpThreads - tile::kRowLanes;
    ChunkProducts products;
    TokenMatrix key_squares{};
    TokenMatrix query_squares{};
#pragma unroll 2
    for (int step = 0; step < kSteps; ++step) {
      const auto [queries, keys, gates] = load_channels(step);
      add_products<T>(query_squares, queries, queries);
      add_products<T>(key_squares, keys, keys);

      const TokenMatrix exponent = sum(weights.from_start, gates, kAnchor);
      TokenMatrix end_keys = sum(weights.to_end, gates, 0);
      TokenMatrix later_query;
      TokenMatrix later_key;
      TokenMatrix earlier_key;
      Four total;
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i) {
        const float since_start = arch::exp2(exponent.values[i]);
        const float key = tile::unpack<T>(keys[i / 2], i % 2);
        later_query.values[i] = tile::unpack<T>(queries[i / 2], i % 2) * since_start;
        later_key.values[i] = key * since_start;
        earlier_key.values[i] = key * arch::exp2(-exponent.values[i]);
        const float to_end = arch::exp2(end_keys.values[i]);
        const bool is_second_row = i / 2 % 2 == 1;
        if (is_second_row) total.elements[i / 4 * 2 + i % 2] = to_end;
        end_keys.values[i] = is_second_row && has_last_row ? key : key * to_end;
      }
      if (has_last_row) factors_.decay[step].by_lane[lane_ % tile::kRowLanes] = total;
      const auto earlier = rounded(earlier_key);
      arch::Bytes16* const readers = address_.in(tiles_.readers, step);
      add_and_store(products.query_key, later_query, earlier.steps[0], readers);
      add_and_store(products.key_key, later_key, earlier.steps[0], readers + kKeysBelow);
      store_end_keys(step, end_keys);
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      products.key_squares[row] = diagonal(key_squares, row);
      products.query_squares[row] = diagonal(query_squares, row);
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

  FOVEAL_DEVICE void store_end_keys(int step, TokenMatrix keys) {
    const auto coarse = rounded(keys);
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i)
      keys.values[i] -= tile::unpack<BFloat16>(coarse.steps[0][i / 2], i % 2);
    arch::store_matrices(address_.in(tiles_.end_keys[0], step), coarse.steps[0]);
    arch::store_matrices(address_.in(tiles_.end_keys[1], step), rounded(keys).steps[0]);
  }

  int lane_ = tile::lane_index();
  LaneAddress address_{lane_ % kChunkTokens};
  Shared& shared_;
  typename Shared::Tiles& tiles_;
  typename Shared::Factors& factors_;
};

}  // namespace foveal::gpu::delta::chunked
