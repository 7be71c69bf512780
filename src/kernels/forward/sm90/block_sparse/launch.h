// The routes of Hopper's block-sparse kernel.
#pragma once

#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "kernels/common/route.h"

namespace foveal::gpu::block_sparse {

extern const Route<AttentionProblem> kRoute;
extern const Route<FineStage> kFineStage;

}  // namespace foveal::gpu::block_sparse
