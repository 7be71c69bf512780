// The routes of `select_tokens` and `score_tokens`.
#pragma once

#include "core/token_problem.h"
#include "kernels/common/needs.h"
#include "kernels/common/route.h"

namespace foveal::gpu::indexer::tokens {

// As gpu.h describes it.
struct Problem : TokenProblem {};

Needs needs_of(const Problem& problem);

extern const Route<Problem> kSm80;
extern const Route<Problem> kSm90;

}  // namespace foveal::gpu::indexer::tokens
