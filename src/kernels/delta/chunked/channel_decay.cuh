// Prepares a chunk's tiles and products when each channel has its own decay (KDA). One warp does
// it.
//
// A product needs e^(G_i - G_j) split into a factor for i and one for j. Both are taken against the
// middle of the chunk's whole decay, and a floor on each token's gate keeps them in range.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

// In base 2. A token that should erase a channel leaves 1.2e-4 of it, a thirtieth of bf16's step.
// The factors then stay within 2^+-104, which leaves 2^23 for q and k themselves.
inline constexpr float kGateFloor = -13;
// Gates are summed on the tensor cores, in fp16; this lifts slow ones out of its subnormal range.
inline constexpr float kGateUnit = 64;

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

template <class Shared>
class ChannelDecay {
 public:
  FOVEAL_DEVICE ChannelDecay(Shared& shared, int slot)
      : shared_(shared), tiles_(shared.tiles[slot]), factors_(shared.factors[slot]) {}

  // `rate` is exp(A_log).
  FOVEAL_DEVICE ChunkProducts prepare(const DeltaProblem& problem, float rate, int tokens) {
    float raw[kGroups][4];
    if (problem.g.dtype == DType::bfloat16) {
      load_narrow_gates<BFloat16>(raw);
    } else if (problem.g.dtype == DType::float16) {
      load_narrow_gates<Half>(raw);
    } else {
      load_wide_gates(raw);
    }

    const DeltaGate& gate = problem.gate;
    const float input_scale = gate_input_scale(gate, rate);
    if (gate.kind == DecayKind::softplus) {
      const float scale = -kGateUnit * rate;
      activate(raw, input_scale, [&](float x) { return scale * softplus2(x); });
    } else if (gate.kind == DecayKind::bounded) {
      const float scale = kGateUnit * kLog2E * gate.lower_bound;
      activate(raw, input_scale,
               [&](float x) { return scale * arch::reciprocal(1 + arch::exp2(x)); });
    } else {
      activate(raw, input_scale, [](float x) { return x; });
    }
    return decay_tiles(tokens);
  }

 private:
  using T = typename Shared::Element;
  static constexpr int kSteps = Shared::kKeyDim / 16;
  static constexpr int kGroups = 2 * kSteps;

  template <class Tile>
  FOVEAL_DEVICE static arch::Bytes16* fragment_address(Tile& source, int first_row, int step) {
    const int lane = tile::lane_index();
    return source.chunk(first_row + lane % kChunkTokens, 2 * step + lane / kChunkTokens);
  }

  // Gates are the right operand of their sum, so a thread has four tokens of every eighth channel.
  template <class Gate>
  FOVEAL_DEVICE void load_narrow_gates(float (&raw)[kGroups][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragment words;
      arch::load_transposed_matrices(words, fragment_address(tiles_.end_keys[0], 0, step));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        raw[2 * step + i / 4][i % 4] = tile::unpack<Gate>(words[i / 2], i % 2);
    }
  }

  FOVEAL_DEVICE void load_wide_gates(float (&raw)[kGroups][4]) {
    const int first_token = tile::fragment_column();
    const int channel = tile::fragment_row(0);
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const int token = first_token + i % 4 / 2 * 8 + i % 2;
      raw[i / 4][i % 4] = arch::float_from_bits(
          tiles_.wide_gates.chunk(token, i / 4 * 2 + channel / 4)->words[channel % 4]);
    }
    arch::sync_warp();  // before any lane overwrites them
  }

  template <class Activation>
  FOVEAL_DEVICE void activate(const float (&raw)[kGroups][4], float input_scale,
                              const Activation& activation) {
    const std::uint32_t floor = arch::pack<Half>(kGateFloor * kGateUnit, kGateFloor * kGateUnit);
    const int channel = tile::fragment_row(0);
#pragma unroll
    for (int first = 0; first < kGroups; first += 4) {
      const Four bias = shared_.gate_bias[first / 4][channel];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int group = first + i / 2;
        const auto gate = [&](int side) {
          return activation(
              arch::fma(raw[group][i % 2 * 2 + side], input_scale, bias.elements[i / 2]));
        };
        gates_[group][i % 2] = arch::max_halves(arch::pack<Half>(gate(0), gate(1)), floor);
      }
    }
  }

  // Row i weighs token j by `sign(i, j)` halves, and a token past the chunk's end by nothing.
  template <class Sign>
  FOVEAL_DEVICE static tile::Operand<Half, kChunkTokens> token_weights(int tokens,
                                                                       const Sign& sign) {
    tile::Operand<Half, kChunkTokens> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto weight = [&](int side) {
        const int token = 8 * (i / 2) + tile::fragment_column() + side;
        return token < tokens ? sign(tile::fragment_row(i % 2), token) * (0.5F / kGateUnit) : 0;
      };
      weights.set(i % 2, i / 2, weight(0), weight(1));
    }
    return weights;
  }

  FOVEAL_DEVICE ChunkProducts decay_tiles(int tokens) {
    const auto from_middle =
        token_weights(tokens, [](int i, int j) { return j <= i ? 1.0F : -1.0F; });
    const auto half_total = token_weights(tokens, [](int, int) { return 1.0F; });
    ChunkProducts products;
    TokenMatrix key_squares{};
    TokenMatrix query_squares{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      arch::Bytes16* const query_address = fragment_address(tiles_.queries_keys, 0, step);
      arch::Bytes16* const key_address = fragment_address(tiles_.queries_keys, kChunkTokens, step);
      Fragment queries;
      Fragment keys;
      arch::load_matrices(queries, query_address);
      arch::load_matrices(keys, key_address);
      add_products<T>(query_squares, queries, queries);
      add_products<T>(key_squares, keys, keys);

      TokenMatrix exponent{};
      TokenMatrix half_exponent{};
      Four half_decay;
      Four decay;
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const auto& gates = gates_[2 * step + group];
        arch::mma<Half>(exponent.values + 4 * group, from_middle.steps[0], gates[0], gates[1]);
        arch::mma<Half>(half_exponent.values + 4 * group, half_total.steps[0], gates[0], gates[1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        half_decay.elements[i] = arch::exp2(half_exponent.at(0, i / 2, i % 2));
        decay.elements[i] = half_decay.elements[i] * half_decay.elements[i];
      }
      factors_.decay[step].own() = decay;

      // Each is rounded twice over: against the middle for the products, and against the chunk's
      // start or end for the state.
      Scaled later_query;
      Scaled later_key;
      Scaled earlier_key;
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i) {
        const float since_middle = arch::exp2(exponent.values[i]);
        const float key = tile::unpack<T>(keys[i / 2], i % 2);
        later_query.values[i] = tile::unpack<T>(queries[i / 2], i % 2) * since_middle;
        later_key.values[i] = key * since_middle;
        earlier_key.values[i] = key * arch::exp2(-exponent.values[i]);
      }
      const auto earlier = rounded(earlier_key);
      add_products<BFloat16>(products.query_key, rounded(later_query).steps[0], earlier.steps[0]);
      add_products<BFloat16>(products.key_key, rounded(later_key).steps[0], earlier.steps[0]);
      later_query.scale_columns(0, half_decay.elements);
      later_key.scale_columns(0, half_decay.elements);
      earlier_key.scale_columns(0, half_decay.elements);
      arch::store_matrices(query_address, rounded(later_query).steps[0]);
      arch::store_matrices(key_address, rounded(later_key).steps[0]);
      store_end_keys(step, earlier_key);
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      products.key_squares[row] = diagonal(key_squares, row);
      products.query_squares[row] = diagonal(query_squares, row);
    }
    return products;
  }

  using Scaled = tile::Accumulator<16>;  // 16 tokens by 16 channels

  FOVEAL_DEVICE static tile::Operand<BFloat16, 16> rounded(const Scaled& scaled) {
    tile::Operand<BFloat16, 16> operand;
    operand.round(scaled);
    return operand;
  }

  FOVEAL_DEVICE void store_end_keys(int step, Scaled keys) {
    const auto coarse = rounded(keys);
#pragma unroll
    for (int i = 0; i < Scaled::kValues; ++i)
      keys.values[i] -= tile::unpack<BFloat16>(coarse.steps[0][i / 2], i % 2);
    arch::store_matrices(fragment_address(tiles_.end_keys[0], 0, step), coarse.steps[0]);
    arch::store_matrices(fragment_address(tiles_.end_keys[1], 0, step), rounded(keys).steps[0]);
  }

  Shared& shared_;
  typename Shared::Tiles& tiles_;
  typename Shared::Factors& factors_;
  std::uint32_t gates_[kGroups][2]{};  // in base 2, times kGateUnit
};

}  // namespace foveal::gpu::delta::chunked
