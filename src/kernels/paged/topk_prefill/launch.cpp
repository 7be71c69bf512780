#include "kernels/paged/topk_prefill/launch.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "core/trace.h"
#include "foveal/context.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/topk_prefill/layout.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/partials.h"
#include "kernels/paged/topk_prefill/union_params.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::topk_prefill {
namespace {

Plan make_plan(const PagedProblem& problem, int short_rows, const unions::Items& united,
               const Layout& layout, const Context& context) {
  const std::int64_t edges =
      std::int64_t{layout.packs} * layout.range_tokens * problem.lists.length;
  return {.problem = problem,
          .short_rows = short_rows,
          .united = united,
          .first_token = 0,
          .tokens = {},
          .entries = Divisor(problem.lists.length),
          .pack_heads = Divisor(layout.pack_heads),
          .kv_head_packs = Divisor(layout.packs / problem.kv_heads),
          .pass_packs = Divisor(layout.pass_packs),
          .packs = layout.packs,
          .links = scratch<Link>(context, edges),
          .edges = scratch<Edge>(context, edges + kEdgesAhead),
          .runs = scratch<Run>(context, edges),
          .totals = scratch<Totals>(context, layout.packs),
          .counters = scratch<std::uint32_t>(context, layout.counters),
          .counter_mask = static_cast<std::uint32_t>(layout.counters - 1)};
}

void launch_sm80(const PagedProblem& problem, const Call& call) {
  launch(problem, sm80_kernels(call.target), call);
}

using enum Needs;

}  // namespace

BlockKernels sm80_kernels(const Target& target) {
  return {sm80::launch_blocks,
          target.resident_blocks(sm80::kMostSharedBytes, sm80::kResidentBlocks)};
}

bool fits_within(const PagedProblem& problem, const Limits& limits) {
  const PagedBatch& batch = problem.batch;
  return problem.lists.present() && problem.lists.length > 0 && batch.tokens > 0 &&
         batch.requests > 0 && problem.head_dim <= kLargeHead &&
         problem.heads <= std::numeric_limits<decltype(Run::pack)>::max() &&
         choose_layout(problem, limits).range_tokens > 0;
}

bool fits(const PagedProblem& problem, const Target& /*target*/) {
  return may_need_prefill(problem.batch) && fits_within(problem, {});
}

void launch_long(const PagedProblem& problem, const BlockKernels& kernels, int num_sms,
                 const Context& context, const Limits& limits, const unions::Items& united) {
  const Layout layout = choose_layout(problem, limits);
  const int tile_edges = std::min(kTileRows / layout.pack_heads, kMaxTileEdges);
  trace::RouteScope::note_plan(
      {{"packed_heads", layout.pack_heads}, {"range_tokens", layout.range_tokens}});
  BlockParams params{
      .pass = {.plan = make_plan(problem, limits.short_rows, united, layout, context),
               .index = 0,
               .first_pack = 0,
               .packs = 0,
               .partials = scratch<char>(context, layout.partial_bytes)},
      .scale = tile::LogitScale::of(problem.options),
      .tile_edges = Divisor(tile_edges),
      .blocks = Divisor(num_sms * kernels.resident_blocks)};
  Pass& pass = params.pass;
  Plan& plan = pass.plan;
  for (; plan.first_token < problem.batch.tokens; plan.first_token += layout.range_tokens) {
    plan.tokens = Divisor(std::min(layout.range_tokens, problem.batch.tokens - plan.first_token));
    launch_inversion(plan, context.stream);
    for (pass.index = 0; pass.index * layout.pass_packs < layout.packs; ++pass.index) {
      pass.first_pack = pass.index * layout.pass_packs;
      pass.packs = std::min(layout.pass_packs, layout.packs - pass.first_pack);
      kernels.launch(params, layout.head_dim, context.stream);
      launch_merge(pass, layout.head_dim, context.stream);
    }
  }
}

void launch(const PagedProblem& problem, const BlockKernels& kernels, const Call& call) {
  decode::sm80::kShortRequests.run(problem, call);
  launch_long(problem, kernels, call.target.num_sms, call.context);
  audit_prefill(problem, call);
}

const Route<PagedProblem> kSm80{
    "paged/topk_prefill/sm80",
    causal | softcap | sinks | lse | keep_padding | window | varlen | prefix_lens | lists | fp8,
    fits, launch_sm80};

}  // namespace foveal::gpu::paged::topk_prefill
