// The end of a row, for the attention kernel and the merge alike.
#pragma once

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/common/split_join.cuh"
#include "tile/row_result.cuh"

namespace foveal::gpu::paged::decode::sm80 {

// Returns the factor that turns the row's sum of values into its output.
FOVEAL_DEVICE float finish_row(const PagedProblem& problem, tile::Statistics statistics,
                               int request, int token, int head, bool stores_lse) {
  tile::RowResult result{.reference = statistics.reference * kLn2, .sum = statistics.sum};
  if (problem.options.sinks.data != nullptr) result.add_sink(problem.options.sinks, head);
  result.normalize();
  if (stores_lse && problem.outputs.lse.data != nullptr)
    result.store({.lse = problem.outputs.lse}, request, token, head);
  return result.factor;
}

}  // namespace foveal::gpu::paged::decode::sm80
