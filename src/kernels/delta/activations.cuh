// The delta rule's input transforms, each as exact as fp32 allows. NaN passes through all of them.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "foveal/delta_rule.h"

namespace foveal::gpu::delta {

FOVEAL_DEVICE float exponential(float x) { return arch::exp2(x * kLog2E); }

FOVEAL_DEVICE float sigmoid(float x) { return arch::reciprocal(1 + exponential(-x)); }

// ln(1 + e) is 2 atanh(e / (2 + e)). The unit's logarithm would lose a small e, and with it the
// slow channels of a head whose exp(A_log) is large.
FOVEAL_DEVICE float softplus(float x) {
  const float small = exponential(-arch::abs(x));
  const float ratio = small * arch::reciprocal(2 + small);
  float series = 2.0F / 13;
#pragma unroll
  for (int power = 11; power > 0; power -= 2) {
    series = arch::fma(series, ratio * ratio, 2.0F / static_cast<float>(power));
  }
  return arch::fma(ratio, series, arch::max(x, 0));
}

// The natural log of the decay. `x` is g + dt_bias, and `rate` is exp(A_log), or 1 without A_log.
FOVEAL_DEVICE float log_decay(const DeltaGate& gate, float x, float rate) {
  if (gate.kind == DecayKind::softplus) return -rate * softplus(x);
  return gate.kind == DecayKind::bounded ? gate.lower_bound * sigmoid(rate * x) : x;
}

// exp(g). A slow decay is applied hundreds of times to one write, which would add up the unit's
// error, so it comes from the series instead.
FOVEAL_DEVICE float decay_factor(float g) {
  constexpr float kSlow = 0.125F;
  float series = 1.0F / 120;
  series = arch::fma(series, g, 1.0F / 24);
  series = arch::fma(series, g, 1.0F / 6);
  series = arch::fma(series, g, 0.5F);
  series = arch::fma(series, g, 1);
  return arch::abs(g) < kSlow ? arch::fma(series, g, 1) : exponential(g);
}

FOVEAL_DEVICE float activated_beta(const DeltaProblem& problem, float beta) {
  return problem.sigmoid_beta ? problem.beta_factor * sigmoid(beta) : beta;
}

// What multiplies a head of q or k, given the sum of its squares.
FOVEAL_DEVICE float norm_factor(const DeltaProblem& problem, float squares) {
  return problem.normalize_qk ? arch::reciprocal_sqrt(squares + kNormEpsilon) : 1;
}

// The sigmoid's derivative, which keeps its precision on both sides.
FOVEAL_DEVICE float sigmoid_slope(float x) {
  const float small = exponential(-arch::abs(x));
  return small * arch::reciprocal((1 + small) * (1 + small));
}

struct GateGradient {
  float d_x;      // that of the raw gate, and a term of dt_bias's
  float d_a_log;  // a term of A_log's
};

// Back through `log_decay`, whose result has the gradient `d_g`. An infinite x gives zeros.
FOVEAL_DEVICE GateGradient gate_gradient(const DeltaGate& gate, float x, float rate, float d_g) {
  if (gate.kind == DecayKind::softplus) {
    const float g = -rate * softplus(x);
    return g == -kInfinity ? GateGradient{} : GateGradient{-rate * sigmoid(x) * d_g, g * d_g};
  }
  if (gate.kind != DecayKind::bounded) return {d_g, 0};
  const float d_x = gate.lower_bound * rate * sigmoid_slope(rate * x) * d_g;
  return {d_x, arch::abs(x) == kInfinity ? 0 : d_x * x};
}

// The derivative of `activated_beta`.
FOVEAL_DEVICE float beta_slope(const DeltaProblem& problem, float beta) {
  return problem.sigmoid_beta ? problem.beta_factor * sigmoid_slope(beta) : 1;
}

}  // namespace foveal::gpu::delta
