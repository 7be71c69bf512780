#include "kernels/paged/launch.h"

#include <cstdint>

#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/audit/launch.h"
#include "kernels/audit/log.h"
#include "kernels/paged/decode/launch.h"
#include "kernels/paged/listed/launch.h"
#include "kernels/paged/single/launch.h"
#include "kernels/paged/united/launch.h"
#include "kernels/paged/unlisted.h"
#include "kernels/support/alignment.h"
#include "kernels/target.h"

namespace foveal::gpu::paged {
namespace {

// The decode kernel shares a block among a few tokens, and prefill among all that list it.
constexpr int kShortRows = 16;

// A batch that looks like decode goes without prefill's launches, so long as the request that might
// hide in it has at most this many rows.
constexpr int kMostHiddenRows = 256;

bool may_need_prefill(const PagedBatch& batch) {
  if (!batch.cu_seqlens_q.present()) return batch.request_tokens > kShortRows;
  return batch.tokens > std::int64_t{batch.requests} * kShortRows ||
         batch.tokens - (batch.requests - 1) > kMostHiddenRows;
}

void launch_with_lists(const PagedProblem& problem, const Target& target, const Context& context) {
  const united::Outcome outcome =
      target.hopper ? united::launch(problem, kShortRows, target.multiprocessors, context)
                    : united::Outcome{};
  listed::launch(problem, kShortRows, target, context, outcome.limits, outcome.items);
}

void launch_aligned(const PagedProblem& problem, const Target& target, const audit::Log& log,
                    const Context& context) {
  const int multiprocessors = target.multiprocessors;
  const bool prefills = may_need_prefill(problem.batch);
  const bool packed = problem.batch.cu_seqlens_q.present();
  // The decode kernels audit what they read; prefill has time for a launch that does.
  const audit::Queue queue{log, audit::Start::early, multiprocessors, context.stream};
  if (target.hopper && single::suits(problem)) {
    single::launch(problem, multiprocessors, log, context.stream);
  } else if (prefills && listed::suits(problem)) {
    if (packed) decode::launch(problem, kShortRows, multiprocessors, log, context);
    launch_with_lists(problem, target, context);
    audit::launch(problem, queue);
  } else if (prefills && unlisted::suits(problem)) {
    unlisted::launch(problem, kShortRows, target, context);
    audit::launch(problem, queue);
    if (packed) decode::launch(problem, kShortRows, multiprocessors, log, context);
  } else {
    decode::launch(problem, problem.batch.tokens, multiprocessors, log, context);
  }
}

}  // namespace

void launch(const PagedProblem& problem, const Target& target, const audit::Log& log,
            const Context& context) {
  const RowsShape shape{1, problem.batch.tokens, problem.heads, problem.head_dim};
  const Rows& out = problem.outputs.out;
  PagedProblem aligned = problem;
  aligned.q = mappable(problem.q, shape, context);
  // A copy starts with the output's values, which rows of padding may have to keep.
  aligned.outputs.out = mappable(out, shape, context);
  launch_aligned(aligned, target, log, context);
  if (aligned.outputs.out.data != out.data) copy_rows(aligned.outputs.out, out, shape, context);
}

}  // namespace foveal::gpu::paged
