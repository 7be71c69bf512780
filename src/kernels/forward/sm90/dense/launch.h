// The ways into Hopper's dense kernel.
#pragma once

#include <algorithm>

#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/common/unions.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/plan/density.h"

namespace foveal::gpu::dense {

// It has no instance for FP8 with ALiBi.
extern const Route<AttentionProblem> kRoute;

// What kRoute would take, by workload.h. It is infinite if the route does not fit.
double estimated_time(const AttentionProblem& problem, const Target& target);

// The tiles that kRoute would run under the problem's block pattern, if it fits.
plan::MaskedTiles masked_tiles(const AttentionProblem& problem, const Target& target);

// As kRoute does, for the packed sequences of more than `short_rows` rows.
void launch_long_ones(const AttentionProblem& problem, int short_rows, const Call& call);

// Whether `launch_paged` takes this problem and cache.
bool reads_cache(const AttentionProblem& problem, const PagedBatch& batch);

// The problem's K and V are a cache's, and its sequences are the batch's requests. If those are
// varlen, the ones of at most `short_rows` rows are not served.
void launch_paged(const AttentionProblem& problem, const PagedBatch& batch, int short_rows,
                  bool may_split, const Call& call);

// The same for the items of `unions`, on the instance of kUnionsConfig.
void launch_unions(const AttentionProblem& problem, const PagedBatch& batch, const Unions& unions,
                   const Call& call);

inline constexpr int kUnionsConfigIdx =
    static_cast<int>(std::ranges::find_if(kConfigs, &Config::unions) - kConfigs.begin());
inline constexpr Config kUnionsConfig = kConfigs[kUnionsConfigIdx];

}  // namespace foveal::gpu::dense
