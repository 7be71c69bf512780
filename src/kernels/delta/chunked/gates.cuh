// The gates as the chunked kernels use them: in base 2, and for a decay per channel in fp16, since
// the tensor cores sum those.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/delta_rule.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::chunked {

// A factor on fp16 gates, which lifts slow ones out of the subnormal range.
inline constexpr float kGateUnit = 64;

FOVEAL_DEVICE float gate_rate(const DeltaGate& gate, int head) {
  const FloatVector& a_log = gate.a_log;
  return a_log.data == nullptr
             ? 1
             : exponential(tile::load_element(a_log.data, a_log.dtype, head * a_log.stride));
}

FOVEAL_DEVICE float gate_bias(const DeltaGate& gate, int head, int channel) {
  const FloatVector& bias = gate.dt_bias;
  if (bias.data == nullptr) return 0;
  return tile::load_element(bias.data, bias.dtype,
                            head * bias.stride + channel * gate.dt_bias_channel_stride);
}

// What `activate` wants g + dt_bias to be multiplied by.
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

// Log decays, times kGateUnit. `rate` is exp(A_log).
template <int Columns>
FOVEAL_DEVICE tile::Operand<Half, Columns> activate(tile::Accumulator<Columns> gates,
                                                    const DeltaGate& gate, float rate) {
  if (gate.kind == DecayKind::softplus) {
    gates.update([scale = -kGateUnit * rate](float x) { return scale * softplus2(x); });
  } else if (gate.kind == DecayKind::bounded) {
    gates.update([scale = kGateUnit * kLog2E * gate.lower_bound](float x) {
      return scale * arch::reciprocal(1 + arch::exp2(x));
    });
  }
  // It only keeps gates finite: its decay is 0.
  const std::uint32_t floor = arch::pack<Half>(-1000 * kGateUnit, -1000 * kGateUnit);
  tile::Operand<Half, Columns> packed;
  packed.round(gates);
#pragma unroll
  for (int i = 0; i < Columns / 4; ++i)
    packed.steps[i / 4][i % 4] = arch::max_halves(packed.steps[i / 4][i % 4], floor);
  return packed;
}

// A thread's word of 8 by 8 weights. Gate t is in the sum of token i if `counts(i, t)`.
template <class Counts>
FOVEAL_DEVICE std::uint32_t gate_weights(const Counts& counts) {
  return token_mask(counts) & arch::pack<Half>(1 / kGateUnit, 1 / kGateUnit);
}

// A head's log decay, in base 2. The floor's decay is 0 in fp32, and a stronger gate would only
// cancel digits in differences of sums.
inline constexpr float kHeadGateFloor = -90;

FOVEAL_DEVICE float head_exponent(float gate) {
  return (gate < kHeadGateFloor ? kHeadGateFloor : gate) * kLog2E;
}

FOVEAL_DEVICE float trained_beta(float beta) {
  return arch::abs(beta) < kLeastBeta ? kLeastBeta : beta;
}

}  // namespace foveal::gpu::delta::chunked
