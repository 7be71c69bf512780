#pragma once

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "tile/elements.cuh"

namespace foveal::gpu::backward {

FOVEAL_DEVICE float sink_of(const AttentionProblem& problem, int head) {
  const FloatVector& sinks = problem.options.sinks;
  if (sinks.data == nullptr) return -kInfinity;
  return tile::load_element(sinks.data, sinks.dtype, head * sinks.stride);
}

}  // namespace foveal::gpu::backward
