#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/latent_problem.h"
#include "kernels/latent/params.h"
#include "tile/row_result.cuh"

namespace foveal::gpu::latent {

FOVEAL_DEVICE void store_scalar(const RowScalars& target, int token, int head, float value) {
  if (target.data != nullptr) target.data[target.strides.offset(0, token, head)] = value;
}

// Returns what turns the row's values into its output.
FOVEAL_DEVICE float finish_row(const LatentProblem& problem, const RowState& state, int token,
                               int head, bool stores_statistics) {
  tile::RowResult result{state.reference * kLn2, state.sum};
  const auto lse = [&] { return result.reference + arch::log2(result.sum) * kLn2; };
  const float keys_lse = state.sum == 0 ? kInfinity : lse();
  if (problem.sinks.data != nullptr) result.add_sink(problem.sinks, head);
  result.normalize();
  if (stores_statistics) {
    store_scalar(problem.lse, token, head, problem.lse_of_keys ? keys_lse : lse());
    store_scalar(problem.max_logits, token, head, state.largest * kLn2);
  }
  return result.factor;
}

}  // namespace foveal::gpu::latent
