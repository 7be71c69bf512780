// A call of `delta_rule_backward`, after validation.
//
// For each token, last to first, with E the gradient of the state after it, S' the decayed state
// before it, and u its update:
//   d_q = scale S^T d_out      E += scale d_out q^T      d_u = E k
//   d_v = beta d_u             d_beta = d_u . (v - S' k)
//   d_k = E^T u - S'^T d_v     E -= d_v k^T              d_g = the sum of E * S' over rows
//   E <- E diag(exp(g))
// The gradients then go back through the norms and activations.
#pragma once

#include "core/delta_problem.h"
#include "core/views.h"

namespace foveal {

struct DeltaBackwardProblem {
  // It has no output, final state, slots or saved steps. `saved` is only read, and may be null.
  DeltaProblem forward{};
  Rows d_out{};               // of q's type
  StatePool d_final_state{};  // one for each sequence; zeros if absent

  // Each has its input's type and shape. Packed rows outside every sequence become 0.
  Rows d_q{};
  Rows d_k{};
  Rows d_v{};
  Rows d_g{};
  Rows d_beta{};

  // Each only if wanted.
  StatePool d_initial_state{};
  float* d_a_log = nullptr;    // [value heads], adjacent
  float* d_dt_bias = nullptr;  // [value heads], or [value heads, key_dim]; adjacent
};

}  // namespace foveal
