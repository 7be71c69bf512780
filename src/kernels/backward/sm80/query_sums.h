#pragma once

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/backward/sm80/params.h"

namespace foveal::gpu::backward::sm80 {

// They start as zeros.
QuerySums new_query_sums(const AttentionProblem& problem, const Context& context);

// Scales the sums into d_q.
void deliver(const QuerySums& sums, const BackwardProblem& problem, void* stream);

}  // namespace foveal::gpu::backward::sm80
