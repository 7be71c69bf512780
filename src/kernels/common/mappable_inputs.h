#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"

namespace foveal::gpu {

inline AttentionProblem with_mappable_inputs(AttentionProblem problem, const Context& context) {
  problem.q = mappable(problem.q, problem.q_shape(), context);
  if (problem.k_shape().rows() == 0) return problem;
  problem.k = mappable(problem.k, problem.k_shape(), context);
  problem.v = mappable(problem.v, problem.v_shape(), context);
  return problem;
}

}  // namespace foveal::gpu
