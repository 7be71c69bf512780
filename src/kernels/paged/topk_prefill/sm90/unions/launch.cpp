#include "kernels/paged/topk_prefill/sm90/unions/launch.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/scratch.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/unions.h"
#include "kernels/paged/as_attention.h"
#include "kernels/paged/topk_prefill/launch.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/sm90/unions/params.h"

namespace foveal::gpu::paged::unions {
namespace {

using Count = std::int64_t;

constexpr int kWarpgroupRows = 64;
constexpr int kConfigIdx = static_cast<int>(
    std::ranges::find_if(dense::kConfigs, &dense::Config::unions) - dense::kConfigs.begin());
constexpr dense::Config kConfig = dense::kConfigs[kConfigIdx];

// The instance has no softcap. Narrow heads would be padded, and cost the listed kernels half.
bool suits_instance(const PagedProblem& problem) {
  return !is_fp8(problem.k.rows.dtype) && problem.options.softcap == 0 &&
         !topk_prefill::has_window(problem) && problem.head_dim > kConfig.head_dim / 2 &&
         problem.head_dim <= kConfig.head_dim && problem.heads / problem.kv_heads <= kWarpgroupRows;
}

}  // namespace

Outcome launch(const PagedProblem& problem, int short_rows, int num_sms, const Context& context) {
  if (!suits_instance(problem)) return {};
  const PagedBatch& batch = problem.batch;
  const int group = problem.heads / problem.kv_heads;
  const int warpgroup_tokens = kWarpgroupRows / group;
  const int tile_tokens = kConfig.warpgroups * warpgroup_tokens;
  const auto token_lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(tile_tokens)));
  if (tile_tokens > dense::Unions::kMostTokens) return {};

  const Count places = Count{batch.tokens} / tile_tokens + batch.requests;
  const Count items = places * problem.kv_heads;
  const auto most_steps = static_cast<int>(
      std::min<Count>({Count{tile_tokens} * group * problem.lists.length / kStepRows,
                       batch.table_columns, kMostSteps}));
  const Count scratch_bytes =
      items * (2 * Count{sizeof(dense::UnionItem)} + most_steps * Count{sizeof(dense::UnionStep)});
  const topk_prefill::Limits rest{.scratch_bytes =
                                      topk_prefill::Limits{}.scratch_bytes - scratch_bytes};
  if (Count{batch.tokens} * problem.kv_heads < Count{num_sms} * tile_tokens ||
      scratch_bytes > rest.scratch_bytes || !topk_prefill::suits(problem, rest)) {
    return {};
  }

  const Params params{.problem = problem,
                      .short_rows = short_rows,
                      .items = {.all = scratch<dense::UnionItem>(context, items),
                                .tile_tokens = Divisor(tile_tokens),
                                .places = Divisor(static_cast<int>(places))},
                      .token_lanes = Divisor(token_lanes),
                      .most_steps = most_steps,
                      .least_items = num_sms,
                      .steps = scratch<dense::UnionStep>(context, items * most_steps),
                      .queue = scratch<dense::UnionItem>(context, items),
                      .counts = scratch<dense::UnionCounts>(context, 1)};
  launch_planning(params, context.stream);
  dense::launch(
      as_attention(problem),
      {.config_idx = kConfigIdx,
       .packed_heads = group,
       .warpgroup_tokens = warpgroup_tokens,
       .block_tokens = tile_tokens,
       .blocks = num_sms},
      context,
      {.box_keys = kListBlockKeys,
       .batch = batch,
       .unions = {.items = params.queue, .steps = params.steps, .counts = params.counts}});
  return {params.items, rest};
}

}  // namespace foveal::gpu::paged::unions
