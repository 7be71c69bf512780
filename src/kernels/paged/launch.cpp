#include "kernels/paged/launch.h"

#include <cstdint>

#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/target.h"
#include "kernels/paged/decode/sm80/launch.h"
#include "kernels/paged/decode/sm90/launch.h"
#include "kernels/paged/prefill.h"
#include "kernels/paged/topk_prefill/launch.h"
#include "kernels/paged/topk_prefill/sm90/unions/launch.h"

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
  const unions::Outcome outcome = target.hopper
                                      ? unions::launch(problem, kShortRows, target.num_sms, context)
                                      : unions::Outcome{};
  topk_prefill::launch(problem, kShortRows, target, context, outcome.limits, outcome.items);
}

void launch_aligned(const PagedProblem& problem, const Target& target, const audit::Log& log,
                    const Context& context) {
  const int num_sms = target.num_sms;
  const bool prefills = may_need_prefill(problem.batch);
  const bool packed = problem.batch.cu_seqlens_q.present();
  // The decode kernels audit what they read; prefill has time for a launch that does.
  const audit::Queue queue{log, audit::Start::early, num_sms, context.stream};
  if (target.hopper && decode::sm90::suits(problem)) {
    decode::sm90::launch(problem, num_sms, log, context.stream);
  } else if (prefills && topk_prefill::suits(problem)) {
    if (packed) decode::sm80::launch(problem, kShortRows, num_sms, log, context);
    launch_with_lists(problem, target, context);
    audit::launch(problem, queue);
  } else if (prefills && prefill::suits(problem)) {
    prefill::launch(problem, kShortRows, target, context);
    audit::launch(problem, queue);
    if (packed) decode::sm80::launch(problem, kShortRows, num_sms, log, context);
  } else {
    decode::sm80::launch(problem, problem.batch.tokens, num_sms, log, context);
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
