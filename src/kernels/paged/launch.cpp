#include "kernels/paged/launch.h"

#include <cstdint>

#include "core/paged_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/route.h"

namespace foveal::gpu::paged {

bool may_need_prefill(const PagedBatch& batch) {
  // A batch that looks like decode goes without, so long as the request that might hide in it has
  // at most this many rows.
  constexpr int kMostHiddenRows = 256;
  if (!batch.cu_seqlens_q.present()) return batch.request_tokens > kShortRows;
  return batch.tokens > std::int64_t{batch.requests} * kShortRows ||
         batch.tokens - (batch.requests - 1) > kMostHiddenRows;
}

void audit_prefill(const PagedProblem& problem, const Call& call) {
  audit::launch(problem, {call.log, audit::Start::early, call.target.num_sms, call.context.stream});
}

void launch(const PagedProblem& problem, const Call& call) {
  const Context& context = call.context;
  const trace::RouteScope scope("paged");
  const RowsShape shape{1, problem.batch.tokens, problem.heads, problem.value_dim};
  const Rows& out = problem.outputs.out;
  PagedProblem aligned = problem;
  aligned.q = mappable(problem.q, {1, shape.tokens, shape.heads, problem.head_dim}, context);
  // A copy starts with the output's values, which rows of padding may have to keep.
  aligned.outputs.out = mappable(out, shape, context);
  run(call.routes.paged, aligned, call);
  if (aligned.outputs.out.data != out.data) copy_rows(aligned.outputs.out, out, shape, context);
}

}  // namespace foveal::gpu::paged
