// The route of the kernel for short sequences.
#pragma once

#include "core/attention_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::forward::short_keys {

extern const Route<AttentionProblem> kRoute;

// Of a packed sequence that `launch_short_ones` serves.
inline constexpr int kMostPackedRows = 128;

// As the route does, but it leaves longer packed sequences to another kernel.
void launch_short_ones(const AttentionProblem& problem, const Call& call);

}  // namespace foveal::gpu::forward::short_keys
