// The routes of the portable forward kernel.
#pragma once

#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/plan/density.h"

namespace foveal::gpu::forward::sm80 {

extern const Route<AttentionProblem> kDense;
extern const Route<AttentionProblem> kGather;
extern const Route<FineStage> kFineStage;

// Whether kGather can serve the problem, and should beat a dense kernel that runs such tiles
// `speed` times as fast as kDense would.
bool gathers_faster(const AttentionProblem& problem, const plan::MaskedTiles& rival, double speed);

// The problem's K and V are a cache's, and its sequences are the batch's requests. If those are
// varlen, the ones of at most `short_rows` rows are not served.
void launch_paged(const AttentionProblem& problem, const PagedBatch& batch, int short_rows,
                  bool may_split, const Call& call);

}  // namespace foveal::gpu::forward::sm80
