// Prefill without lists, by a forward kernel that follows the page table.
#pragma once

#include <cstdint>
#include <limits>

#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/paged/as_attention.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/prefill/finish.h"

namespace foveal::gpu::paged::prefill {

inline bool fits(const PagedProblem& problem, const Target& /*target*/) {
  const PagedBatch& batch = problem.batch;
  // With a scale for each key, a row's gain would depend on keys that only its neighbours see.
  const bool wanted = problem.batch_invariant ? !problem.k.scale.vary() && !problem.v.scale.vary()
                                              : may_need_prefill(batch);
  return wanted && batch.requests > 0 && batch.pages > 0 && batch.table_columns > 0 &&
         std::int64_t{batch.tokens} * problem.heads <= std::numeric_limits<int>::max() / 2;
}

template <auto kLaunchPaged>
void launch(const PagedProblem& problem, const Call& call) {
  if (problem.batch_invariant) {  // one kernel takes the requests of every size
    kLaunchPaged(as_attention(problem), problem.batch, 0, false, call.unaudited());
    return launch_finish(problem, call);
  }
  // A merge writes every row, padding included.
  const bool may_split = !problem.batch.cu_seqlens_q.present() || problem.writes_padding;
  kLaunchPaged(as_attention(problem), problem.batch, kShortRows, may_split, call.unaudited());
  audit_prefill(problem, call);
  // Last, since a merge leaves arbitrary values in its rows.
  decode::sm80::kShortRequests.run(problem, call);
}

}  // namespace foveal::gpu::paged::prefill
