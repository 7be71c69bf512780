// A warp's slab of gates, through their activation and back.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "kernels/delta/chunked/stored_number.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

using GateSlab = tile::Operand<Half, kHalfTokens>;

// The first threads bring in a channel's bias each, and the head's rate. Nothing waits for the
// loads until `publish`.
class GateParameters {
 public:
  FOVEAL_DEVICE GateParameters(const DeltaProblem& problem, const Place& place)
      : gate_(problem.gate) {
    const int own = arch::thread_index();
    const int channel = place.course.part * kPartKeys + own;
    const FloatVector& bias = gate_.dt_bias;
    if (bias.data != nullptr && own < kPartKeys && channel < problem.key_dim)
      number_.load(bias.data, bias.dtype,
                   place.head * bias.stride + channel * gate_.dt_bias_channel_stride);
    if (gate_.a_log.data != nullptr && own == kPartKeys)
      number_.load(gate_.a_log.data, gate_.a_log.dtype, place.head * gate_.a_log.stride);
  }

  FOVEAL_DEVICE void publish(ChannelStorage& shared) const {
    const int own = arch::thread_index();
    if (own < kPartKeys) shared.gate_biases[own] = number_.value(gate_.dt_bias.dtype);
    if (own == kPartKeys) shared.rate = exponential(number_.value(gate_.a_log.dtype));
  }

 private:
  const DeltaGate& gate_;
  StoredNumber number_;  // 0 if it is absent
};

template <class Shared>
class ChannelGates {
 public:
  FOVEAL_DEVICE ChannelGates(const GradientParams& params, Shared& shared, const Seat& seat)
      : params_(params), problem_(params.problem.forward), shared_(shared), seat_(seat) {}

  // To the bit as the scans do. Tokens past the end do not decay.
  [[nodiscard]] FOVEAL_DEVICE GateSlab activated(int tokens) const {
    const float rate = shared_.rate;
    const float scale = gate_input_scale(problem_.gate, rate);
    Slab gates = raw_gates();
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float bias = shared_.gate_biases[seat_.channel(row)] * scale;
      gates.update_row(row, [&](float g) { return arch::fma(g, scale, bias); });
    }
    GateSlab slab = activate(gates, problem_.gate, rate);
    if (tokens < kTokens) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const int left = tokens - seat_.token(i / 2 * 2);
        slab.steps[i / 4][i % 4] &= left > 1 ? ~0U : (left > 0 ? 0xFFFFU : 0);
      }
    }
    return slab;
  }

  // Leaves the raw gates' gradient in their place, and stores the terms of d_dt_bias. Returns the
  // warp's term of d_a_log.
  FOVEAL_DEVICE float differentiate(Slab& d_gates, const GateSlab& activated, const Place& place,
                                    Course course) const {
    const DecayKind kind = problem_.gate.kind;
    float d_a_log = 0;
    if (kind != DecayKind::given) {
      if (course.tokens < kTokens) [[unlikely]] {
#pragma unroll
        for (int i = 0; i < Slab::kValues; ++i)
          if (seat_.token(i / 4 * 2 + i % 2) >= course.tokens) d_gates.values[i] = 0;
      }
      const Slab raw = raw_gates();
      d_a_log = kind == DecayKind::softplus ? to_raw<DecayKind::softplus>(d_gates, raw, activated)
                                            : to_raw<DecayKind::bounded>(d_gates, raw, activated);
    }
    if (problem_.g.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < Slab::kValues; ++i) wide_gate(i) = d_gates.values[i];
    } else {
      seat_.store(shared_.panels.keys.narrow_gates, problem_.g.dtype, d_gates);
    }
    if (params_.parameter_terms == nullptr) return 0;
    store_bias_terms(d_gates, place);
    return tile::sum_over_lanes<tile::kWarpThreads>(d_a_log);
  }

 private:
  // Groups are 8 rows apart, so they have the same swizzle.
  [[nodiscard]] FOVEAL_DEVICE float& wide_gate(int i) const {
    const int channel = seat_.channel(i / 2 % 2);
    arch::Bytes16* const chunk =
        shared_.panels.keys.wide_gates.chunk(seat_.token(i % 2), channel / 4);
    return reinterpret_cast<float*>(chunk + i / 4 * 8 * tile::kPanelChunks)[channel % 4];
  }

  [[nodiscard]] FOVEAL_DEVICE Slab raw_gates() const {
    Slab slab;
    if (problem_.g.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < Slab::kValues; ++i) slab.values[i] = wide_gate(i);
      return slab;
    }
    Fragment words[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      seat_.load(words[block], shared_.panels.keys.narrow_gates, seat_.half, block);
    const auto widen = [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < Slab::kValues; ++i)
        slab.values[i] = tile::unpack<T>(words[i / 8][i / 2 % 4], i % 2);
    };
    problem_.g.dtype == DType::float16 ? widen(Half{}) : widen(BFloat16{});
    return slab;
  }

  // As `gate_gradient`, but with the log decays at hand.
  template <DecayKind Kind>
  FOVEAL_DEVICE float to_raw(Slab& d_gates, const Slab& raw, const GateSlab& activated) const {
    const float rate = shared_.rate;
    const float biases[]{shared_.gate_biases[seat_.channel(0)],
                         shared_.gate_biases[seat_.channel(1)]};
    float sums[tile::kThreadRows]{};
#pragma unroll
    for (int i = 0; i < Slab::kValues; ++i) {
      const int row = i / 2 % 2;
      const float x = raw.values[i] + biases[row];
      float& gradient = d_gates.values[i];
      if constexpr (Kind == DecayKind::softplus) {
        sums[row] = arch::fma(gradient, activated.at(row, i / 4, i % 2), sums[row]);
        gradient *= -rate * sigmoid(x);
      } else {
        gradient *= problem_.gate.lower_bound * rate * sigmoid_slope(rate * x);
        if (arch::abs(x) != kInfinity) sums[row] = arch::fma(gradient, x, sums[row]);
      }
    }
    return (sums[0] + sums[1]) * (Kind == DecayKind::softplus ? kLn2 / kGateUnit : 1);
  }

  FOVEAL_DEVICE void store_bias_terms(const Slab& d_gates, const Place& place) const {
    float* const terms = params_.terms_of(place.record, seat_.half) + place.head * problem_.key_dim;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) sum += d_gates.at(row, i / 2, i % 2);
      sum = tile::sum_over_lanes<tile::kRowLanes>(sum);
      const int channel = place.course.part * kPartKeys + seat_.channel(row);
      if (seat_.lane % tile::kRowLanes == 0 && channel < problem_.key_dim) terms[channel] = sum;
    }
  }

  const GradientParams& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
  const Seat& seat_;
};

}  // namespace foveal::gpu::delta::backward::chunked
