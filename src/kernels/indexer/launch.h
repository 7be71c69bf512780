// The routes of `select_blocks` and `rank_blocks`.
#pragma once

#include "core/paged_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::indexer {

// Each problem is as gpu.h describes, and its pages hold kListBlockKeys keys.
extern const Route<SelectProblem> kRank;  // for scores that are already there
extern const Route<SelectProblem> kFp32;
extern const Route<SelectProblem> kSm80;
extern const Route<SelectProblem> kSm90;

}  // namespace foveal::gpu::indexer
