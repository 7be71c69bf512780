// Prepares a chunk's tiles and products when each channel has its own decay (KDA). One warp does
// it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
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
#pragma unroll 1
    for (int panel = 0; panel < kSteps / 2; ++panel) activate_gates(problem, rate, panel);
    arch::sync_warp();
    return decay_tiles(tokens);
  }

 private:
  using T = typename Shared::Element;
  static constexpr int kSteps = Shared::kKeyDim / 16;
  // Distances, in chunks of 16 bytes.
  static constexpr int kEightRows = 8 * tile::kPanelChunks;
  static constexpr int kEndKeyChunks = kChunkTokens * 2 * kSteps;

  // Gates are the right operand of their sum, so of 32 channels a thread has every eighth, and of
  // each of those four tokens.
  using Gates = tile::Accumulator<32>;

  template <class Gate>
  FOVEAL_DEVICE void load_narrow_gates(Gates& gates, int panel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment words;
      arch::load_transposed_matrices(words, gates_.in(tiles_.end_keys[0], 2 * panel + half));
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
  FOVEAL_DEVICE void activate_gates(const DeltaProblem& problem, float rate, int panel) {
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
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packed.steps[half][i] = arch::max_halves(packed.steps[half][i], floor);
      arch::store_matrices(gates_.in(tiles_.end_keys[0], 2 * panel + half), packed.steps[half]);
    }
  }

  FOVEAL_DEVICE static std::uint32_t to_bfloat16s(std::uint32_t word) {
    if constexpr (std::is_same_v<T, BFloat16>) return word;
    return arch::pack<BFloat16>(tile::unpack<T>(word, 0), tile::unpack<T>(word, 1));
  }

  // The chunk's tokens, by 16 channels.
  struct Step {
    int index;
    arch::Bytes16* readers;
    arch::Bytes16* end_keys;
    Fragment gates;
    Fragment halves[2];  // of the tokens: q and k of 8 channels, and of the next 8

    [[nodiscard]] FOVEAL_DEVICE Patch patch(int half, int group) const {
      return {halves[half][2 * group], halves[half][2 * group + 1], gates[2 * group + half]};
    }
  };

  template <class Body>
  FOVEAL_DEVICE void for_each_step(const Body& body) {
#pragma unroll 2
    for (int index = 0; index < kSteps; ++index) {
      Step step;
      step.index = index;
      step.readers = readers_.in(tiles_.readers, index);
      step.end_keys = gates_.in(tiles_.end_keys[0], index);
      arch::load_matrices(step.gates, step.end_keys);
      arch::load_matrices(step.halves[0], step.readers);
      arch::load_matrices(step.halves[1], step.readers + kEightRows);
      body(step);
    }
  }

  // In two passes, since one would not fit in the registers.
  FOVEAL_DEVICE ChunkProducts decay_tiles(int tokens) {
    const GateSums sums(tokens);
    HalvedProducts<T> halved;
    for_each_step([&](const Step& step) {
#pragma unroll
      for (int group = 0; group < 2; ++group)
        halved.add({step.patch(0, group), step.patch(1, group)}, sums);
    });
    const ChunkProducts products = halved.gather();

    // The last token's decay from the start is the whole chunk's.
    const int last_lane = lane_ - (tile::kWarpThreads - tile::kRowLanes);
    for_each_step([&](const Step& step) {
      const Four from_start = store_decayed(step, sums);
      if (last_lane >= 0) factors_.decay[step.index].by_lane[last_lane] = from_start;
    });
    return products;
  }

  // q and k under their decays replace the raw ones, and the end keys replace the gates.
  FOVEAL_DEVICE static Four store_decayed(const Step& step, const GateSums& sums) {
    Fragment readers[2];
    Fragment end_keys[2];  // rounded, and their rounding errors
    Four total;
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const Patches patches{step.patch(0, group), step.patch(1, group)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Decays decays = sums.to_chunk_ends(half, patches);
        const Patch from_start = decayed<T>(patches[half], decays, 0);
        readers[half][2 * group] = to_bfloat16s(from_start.queries);
        readers[half][2 * group + 1] = to_bfloat16s(from_start.keys);
        total.elements[2 * group] = decays.values[0];
        total.elements[2 * group + 1] = decays.values[1];

        const float left = tile::unpack<T>(patches[half].keys, 0) * decays.values[2];
        const float right = tile::unpack<T>(patches[half].keys, 1) * decays.values[3];
        const std::uint32_t coarse = arch::pack<BFloat16>(left, right);
        end_keys[0][2 * group + half] = coarse;
        end_keys[1][2 * group + half] = arch::pack<BFloat16>(
            left - tile::unpack<BFloat16>(coarse, 0), right - tile::unpack<BFloat16>(coarse, 1));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      arch::store_matrices(step.readers + i * kEightRows, readers[i]);
      arch::store_matrices(step.end_keys + i * kEndKeyChunks, end_keys[i]);
    }
    return total;
  }

  int lane_ = tile::lane_index();
  LaneAddress gates_{lane_ % kChunkTokens};
  LaneAddress readers_{lane_ / 8 % 2 * kChunkTokens + lane_ % 8};  // 8 queries, then their keys
  Shared& shared_;
  typename Shared::Tiles& tiles_;
  typename Shared::Factors& factors_;
};

}  // namespace foveal::gpu::delta::chunked
