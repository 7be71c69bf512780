#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::forward::short_keys {

// The problem's mask as the bias that `Params` describes: itself, or a copy in scratch memory.
ElementMask as_dense_bias(const AttentionProblem& problem, const Context& context);

}  // namespace foveal::gpu::forward::short_keys
