// Takes a token's gradients back through the norms and activations, and stores them.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/delta_tokens.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

// In each function, a row of fp32 numbers is filled to a whole number of vectors.
using DeltaRow = float[kMaxDeltaHeadSize];

inline void read_row(const Rows& rows, RowIndex row, int width, float* target) {
  convert_elements(rows.data, rows.dtype, offset_of(rows.strides, row), 1, width, target);
}

inline void write_row(const Rows& rows, RowIndex row, int width, const float* source) {
  with_typed(rows.data, rows.dtype, [&](auto* data) {
    data += offset_of(rows.strides, row);
    for (int at = 0; at < width; at += kLanes) {
      store_some(data + at, 1, width - at, load(source + at));
    }
  });
}

FOVEAL_INLINE Floats sigmoid_slope(Floats x) {
  const Floats small = exp_of_minus_size(x);
  return small / ((1 + small) * (1 + small));
}

// Leaves the sum of a row in its first place, and zeros in the rest of that vector.
inline void add_up(float* row, int width) {
  Floats sum{};
  for (int at = 0; at < width; at += kLanes) {
    sum += counting_from(at) < width ? load(row + at) : Floats{};
  }
  store(row, Floats{total_of(sum)});
}

// For q or k. The norm takes away the gradient's part along the row itself.
inline void write_key_gradient(const DeltaProblem& problem, const Rows& raw, const Rows& target,
                               RowIndex row, float scale, float* gradient) {
  const int width = problem.key_dim;
  DeltaRow input;
  read_row(raw, row, width, input);
  float factor = 1;
  float along = 0;
  if (problem.normalize_qk) {
    const float squares = inner_product(input, input, width) + kNormEpsilon;
    factor = 1 / __builtin_sqrtf(squares);
    along = inner_product(input, gradient, width) / squares;
  }
  for (int at = 0; at < width; at += kLanes) {
    store(gradient + at, (load(gradient + at) - along * load(input + at)) * (factor * scale));
  }
  write_row(target, row, width, gradient);
}

// `gradient` has a number for each value channel.
inline void write_beta_gradient(const DeltaBackwardProblem& problem, RowIndex row,
                                float* gradient) {
  const DeltaProblem& forward = problem.forward;
  const int width = forward.beta_per_channel ? forward.value_dim : 1;
  if (!forward.beta_per_channel) add_up(gradient, forward.value_dim);
  if (forward.sigmoid_beta) {
    DeltaRow logits;
    read_row(forward.beta, row, width, logits);
    for (int at = 0; at < width; at += kLanes) {
      const Floats slope = forward.beta_factor * sigmoid_slope(load(logits + at));
      store(gradient + at, load(gradient + at) * slope);
    }
  }
  write_row(problem.d_beta, row, width, gradient);
}

// Some tokens' terms of the parameters' gradients, for each channel of g.
struct GateTerms {
  DeltaRow a_log;
  DeltaRow dt_bias;
};

// `gradient` is that of the log decay, with a number for each key channel.
inline void write_gate_gradient(const DeltaBackwardProblem& problem, const DeltaTokenReader& reader,
                                RowIndex row, float* gradient, GateTerms& terms) {
  const DeltaProblem& forward = problem.forward;
  const DeltaGate& gate = forward.gate;
  const int width = gate.per_channel ? forward.key_dim : 1;
  if (!gate.per_channel) add_up(gradient, forward.key_dim);
  if (gate.kind == DecayKind::given) return write_row(problem.d_g, row, width, gradient);

  DeltaRow raw;
  read_row(forward.g, row, width, raw);
  const float rate = reader.rate();
  for (int at = 0; at < width; at += kLanes) {
    const Floats x = load(raw + at) + load(reader.bias() + at);
    const Floats d_g = load(gradient + at);
    Floats d_x;
    Floats d_a_log;
    // An infinite x has no effect on the decay, so it must not leave 0 times infinity.
    if (gate.kind == DecayKind::softplus) {
      const Floats g = -rate * softplus(x);
      d_x = g == -kInfinity ? Floats{} : -rate * sigmoid(x) * d_g;
      d_a_log = g == -kInfinity ? Floats{} : g * d_g;
    } else {
      d_x = gate.lower_bound * rate * sigmoid_slope(rate * x) * d_g;
      d_a_log = absolute(x) == kInfinity ? Floats{} : d_x * x;
    }
    store(gradient + at, d_x);
    store(terms.a_log + at, load(terms.a_log + at) + d_a_log);
    store(terms.dt_bias + at, load(terms.dt_bias + at) + d_x);
  }
  write_row(problem.d_g, row, width, gradient);
}

}  // namespace foveal::cpu::FOVEAL_ISA
