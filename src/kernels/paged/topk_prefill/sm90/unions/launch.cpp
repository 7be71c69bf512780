// Prefill with lists, for the tiles of tokens that choose alike: Hopper's dense kernel walks the
// union of their lists, and each token ignores what it did not choose. The device decides which
// tiles those are, and the usual kernels take the rest.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/paged/as_attention.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/topk_prefill/launch.h"
#include "kernels/paged/topk_prefill/union_params.h"

namespace foveal::gpu::paged {
namespace unions {
namespace {

using Count = std::int64_t;
using dense::kUnionsConfig;

struct Sizes {
  int tile_tokens;
  Count places;
  Count items;
  int most_steps;

  explicit Sizes(const PagedProblem& problem)
      : tile_tokens(kUnionsConfig.warpgroups * (dense::kWarpgroupRows / group_of(problem))),
        places(Count{problem.batch.tokens} / tile_tokens + problem.batch.requests),
        items(places * problem.kv_heads),
        most_steps(static_cast<int>(std::min<Count>(
            {Count{tile_tokens} * group_of(problem) * problem.lists.length / kStepRows,
             problem.batch.table_columns, kMostSteps}))) {}

  static int group_of(const PagedProblem& problem) { return problem.heads / problem.kv_heads; }

  [[nodiscard]] Count scratch_bytes() const {
    return items *
           (2 * Count{sizeof(dense::UnionItem)} + most_steps * Count{sizeof(dense::UnionStep)});
  }

  [[nodiscard]] topk_prefill::Limits limits_of_rest() const {
    return {.scratch_bytes = topk_prefill::Limits{}.scratch_bytes - scratch_bytes()};
  }
};

// Narrow heads would be padded, and cost the usual kernels half.
bool fits(const PagedProblem& problem, const Target& target) {
  if (problem.head_dim <= kUnionsConfig.head_dim / 2 || problem.head_dim > kUnionsConfig.head_dim ||
      Sizes::group_of(problem) > dense::kWarpgroupRows || !may_need_prefill(problem.batch)) {
    return false;
  }
  const Sizes sizes(problem);
  return sizes.tile_tokens <= dense::Unions::kMostTokens &&
         Count{problem.batch.tokens} * problem.kv_heads >=
             Count{target.num_sms} * sizes.tile_tokens &&
         sizes.scratch_bytes() <= sizes.limits_of_rest().scratch_bytes &&
         topk_prefill::fits_within(problem, sizes.limits_of_rest());
}

void launch(const PagedProblem& problem, const Call& call) {
  const Context& context = call.context;
  const Sizes sizes(problem);
  decode::sm80::kShortRequests.run(problem, call);
  const Params params{
      .problem = problem,
      .short_rows = kShortRows,
      .items = {.all = scratch<dense::UnionItem>(context, sizes.items),
                .tile_tokens = Divisor(sizes.tile_tokens),
                .places = Divisor(static_cast<int>(sizes.places))},
      .token_lanes =
          Divisor(static_cast<int>(std::bit_ceil(static_cast<unsigned>(sizes.tile_tokens)))),
      .most_steps = sizes.most_steps,
      .least_items = call.target.num_sms,
      .steps = scratch<dense::UnionStep>(context, sizes.items * sizes.most_steps),
      .queue = scratch<dense::UnionItem>(context, sizes.items),
      .counts = scratch<dense::UnionCounts>(context, 1)};
  launch_planning(params, context.stream);
  dense::launch_unions(as_attention(problem), problem.batch,
                       {.items = params.queue, .steps = params.steps, .counts = params.counts},
                       call.unaudited());
  topk_prefill::launch_long(problem, topk_prefill::kSm90Kernels, call.target.num_sms, context,
                            sizes.limits_of_rest(), params.items);
  audit_prefill(problem, call);
}

}  // namespace
}  // namespace unions

using enum Needs;

const Route<PagedProblem> topk_prefill::kUnions{
    "paged/topk_prefill/sm90/unions",
    causal | sinks | lse | keep_padding | varlen | prefix_lens | lists, unions::fits,
    unions::launch};

}  // namespace foveal::gpu::paged
