// The end of a row, for the attention kernel and the merge alike.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/paged/decode/sm80/params.h"
#include "tile/row_result.cuh"

namespace foveal::gpu::paged::decode::sm80 {

inline constexpr int kQuadChannels = 4;  // a thread writes this many at once

// What to subtract from logits. A row that has seen no key then gets weights of 0, not NaN.
FOVEAL_DEVICE float shift_for(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

// Returns the factor that turns the row's sum of values into its output.
FOVEAL_DEVICE float finish_row(const PagedProblem& problem, Statistics statistics, int token,
                               int head, bool stores_lse) {
  tile::RowResult result{.reference = statistics.maximum * kLn2, .sum = statistics.sum};
  if (problem.options.sinks.data != nullptr) result.add_sink(problem.options.sinks, head);
  result.normalize();
  if (stores_lse && problem.outputs.lse.data != nullptr)
    result.store({.lse = problem.outputs.lse}, 0, token, head);
  return result.factor;
}

}  // namespace foveal::gpu::paged::decode::sm80
