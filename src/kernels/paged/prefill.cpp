#include "kernels/paged/prefill.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>

#include "core/attention_problem.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/target.h"
#include "kernels/forward/sm80/launch.h"
#include "kernels/forward/sm80/plan.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/plan.h"
#include "kernels/paged/as_attention.h"

namespace foveal::gpu::paged::prefill {
namespace {

// Most of a packed batch's requests may be short, so it is planned as one that has all the rows.
dense::Plan plan_packed(AttentionProblem problem, int config_idx, int short_rows, bool may_split,
                        int num_sms) {
  const int long_requests = std::min(problem.batch, problem.q_tokens / (short_rows + 1));
  problem.batch = 1;
  dense::Plan plan = dense::make_plan(problem, config_idx, num_sms);
  if (!may_split) plan.splits = 1;
  const int most_tiles = problem.q_tokens / plan.block_tokens + long_requests;
  plan.most_items = most_tiles * (problem.heads / plan.packed_heads) * plan.splits;
  plan.blocks = std::min(plan.most_items, num_sms);
  plan.dynamic = plan.most_items > plan.blocks;
  return plan;
}

bool suits_dense_kernel(const AttentionProblem& problem, const PagedBatch& batch) {
  return !is_fp8(problem.k.dtype) && batch.page_size() >= dense::Pages::kLeastBoxKeys &&
         dense::reads_pages(dense::kConfigs.at(dense::choose_config(problem)));
}

}  // namespace

bool suits(const PagedProblem& problem) {
  const PagedBatch& batch = problem.batch;
  return !problem.lists.present() && batch.requests > 0 && batch.pages > 0 &&
         batch.table_columns > 0 &&
         std::int64_t{batch.tokens} * problem.heads <= std::numeric_limits<int>::max() / 2;
}

void launch(const PagedProblem& problem, int short_rows, const Target& target,
            const Context& context) {
  const AttentionProblem attention = as_attention(problem);
  const int num_sms = target.num_sms;
  const bool packed = problem.batch.cu_seqlens_q.present();
  // A merge writes every row, padding included.
  const bool may_split = !packed || problem.writes_padding;
  if (!target.hopper || !suits_dense_kernel(attention, problem.batch)) {
    using enum forward::sm80::Splitting;
    return forward::sm80::launch_paged(attention, problem.batch, short_rows,
                                       may_split ? kIfFewItems : kNever, num_sms, context);
  }
  const int config_idx = dense::choose_config(attention);
  const dense::Plan plan = packed
                               ? plan_packed(attention, config_idx, short_rows, may_split, num_sms)
                               : dense::make_plan(attention, config_idx, num_sms);
  const int tile_keys = dense::kConfigs.at(config_idx).tile_keys;
  dense::launch(attention, plan, context,
                {.box_keys = std::gcd(problem.batch.page_size(), tile_keys),
                 .short_rows = short_rows,
                 .batch = problem.batch});
}

}  // namespace foveal::gpu::paged::prefill
