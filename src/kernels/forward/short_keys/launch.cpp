#include "kernels/forward/short_keys/launch.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/trace.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/block_count.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/route.h"
#include "kernels/common/target.h"
#include "kernels/forward/dense_bias.h"
#include "kernels/forward/short_keys/params.h"
#include "kernels/plan/work.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::forward::short_keys {
namespace {

using plan::Count;

constexpr int kUsualWarps = 4;
constexpr int kUsualBlocks = 4;  // on an SM
constexpr int kMostItemRows = 512;
constexpr int kMostSharedBytes = 99 * 1024;  // that every GPU gives a block
constexpr int kMostGroup = 256;              // so that a block's tasks stay few

// A sequence's: exact for a plain batch, and the mean for a packed one.
struct Lengths {
  Count rows;
  Count keys;

  explicit Lengths(const AttentionProblem& problem)
      : rows(plan::typical_tokens(problem, problem.cu_seqlens_q, problem.q_tokens)),
        keys(plan::typical_tokens(problem, problem.cu_seqlens_k, problem.kv_tokens)) {}
};

// 0 if there is none.
int width_of(const AttentionProblem& problem) {
  const auto* const found =
      std::ranges::lower_bound(kWidths, std::max(problem.head_dim, problem.value_dim));
  return found == kWidths.end() ? 0 : *found;
}

bool fits(const AttentionProblem& problem, const Target& /*target*/) {
  const int width = width_of(problem);
  const Rows& out = problem.outputs.out;
  const bool masked = problem.mask.data != nullptr;
  const int group = problem.heads / problem.kv_heads;
  if (width == 0 || (masked && width > kWidestBiased) || problem.kv_tokens == 0 ||
      group > kMostGroup || (out.dtype != problem.q.dtype && out.dtype != DType::float32) ||
      !is_aligned(out, problem.out_shape())) {
    return false;
  }
  // Measured on an H100. The general kernels win from here, later if they pad heads or digest a
  // mask.
  const auto [rows, keys] = Lengths(problem);
  const bool biased = problem.mask.is_additive();
  const Count most_keys = biased ? 512 : (masked || width < 64 ? 128 : 64);
  // With few tasks all is latency, and with few rows for its keys a block would be mostly idle.
  constexpr Count kLeastTasks = 256;
  const Count row_tasks = ceil_div<Count>(rows, kTaskRows);
  return keys <= most_keys && row_tasks * problem.batch * problem.heads >= kLeastTasks &&
         keys <= 64 * row_tasks * group;
}

// Few blocks are cut smaller, down to a task for each warp.
void choose_rows(Plan& plan, const AttentionProblem& problem, Count head_blocks,
                 const Target& target) {
  plan.item_tokens = kMostPackedRows;
  if (problem.cu_seqlens_q.present()) return;
  const int row_tasks = ceil_div(problem.q_tokens, kTaskRows);
  const int least_tasks = ceil_div(kUsualWarps, problem.heads / problem.kv_heads);
  const Count wanted = ceil_div(Count{kUsualBlocks} * target.num_sms, problem.batch * head_blocks);
  const int items = std::max(static_cast<int>(std::min<Count>(wanted, row_tasks / least_tasks)),
                             ceil_div(problem.q_tokens, kMostItemRows));
  plan.item_tokens = ceil_div(row_tasks, items) * kTaskRows;
  plan.sequence_items = Divisor(ceil_div(problem.q_tokens, plan.item_tokens));
}

Plan make_plan(const AttentionProblem& problem, bool leaves_long, const Target& target) {
  const auto [rows, keys] = Lengths(problem);
  const bool packed = problem.cu_seqlens_q.present();
  const int group = problem.heads / problem.kv_heads;
  Plan plan{.width = width_of(problem), .warps = kUsualWarps, .leaves_long = packed && leaves_long};

  // Of packed sequences many are well under the mean, and some well over it.
  const Count head_tasks = group * ceil_div<Count>(packed ? rows / 3 + 1 : rows, kTaskRows);
  // Two tasks for each warp spread a block's start, but more than four heads cost too much room.
  const Count heads = std::min<Count>(ceil_div<Count>(2 * kUsualWarps, head_tasks), kUsualWarps);
  plan.block_heads = std::min(static_cast<int>(heads), problem.kv_heads);
  plan.head_blocks = Divisor(ceil_div(problem.kv_heads, plan.block_heads));
  choose_rows(plan, problem, plan.head_blocks.value(), target);
  if (packed && !leaves_long) plan.later_items = ceil_div(problem.q_tokens, plan.item_tokens);

  const Count wanted =
      problem.cu_seqlens_k.present() ? 128 : plan.block_heads * round_up<Count>(keys, kPieceKeys);
  const int most_rows =
      (kMostSharedBytes - kItemBytes) / row_bytes(plan.width) - most_warps(plan.width) * kTaskRows;
  plan.capacity =
      static_cast<int>(std::min<Count>(wanted, most_rows / 2 / kPieceKeys * kPieceKeys));

  // Where few blocks fit on an SM, each gets more warps, but no more than share its tasks evenly.
  const int tasks = plan.block_heads * group * plan.item_tokens / kTaskRows;
  if (!packed && target.resident_blocks(plan.shared_bytes(), kUsualBlocks) < kUsualBlocks)
    plan.warps = ceil_div(tasks, ceil_div(tasks, most_warps(plan.width)));
  return plan;
}

template <std::size_t... Indices>
void launch_instance(const Params& params, int blocks, void* stream,
                     std::index_sequence<Indices...> /*indices*/) {
  ((params.plan.width == kWidths[Indices] ? launch_width<kWidths[Indices]>(params, blocks, stream)
                                          : void()),
   ...);
}

void run(const AttentionProblem& problem, bool leaves_long, const Call& call) {
  const Plan plan = make_plan(problem, leaves_long, call.target);
  Params params{.problem = with_mappable_inputs(problem, call.context),
                .plan = plan,
                .group = problem.heads / problem.kv_heads,
                .scale = tile::LogitScale::of(problem.options),
                .audited = audit::sequences_of(problem, call.log)};
  if (problem.mask.data != nullptr) params.problem.mask = as_dense_bias(problem, call.context);
  trace::RouteScope::note_plan({{"block_heads", plan.block_heads}, {"capacity", plan.capacity}});
  const Count items =
      plan.later_items + Count{problem.sequence_count()} * plan.sequence_items.value();
  launch_instance(params, block_count(items * plan.head_blocks.value()), call.context.stream,
                  std::make_index_sequence<kWidths.size()>{});
}

void launch(const AttentionProblem& problem, const Call& call) { run(problem, false, call); }

using enum Needs;

}  // namespace

const Route<AttentionProblem> kRoute{
    "forward/short_keys",
    causal | window | q_offset | softcap | sinks | lengths | lse | state | varlen | mask | bias,
    fits, launch};

void launch_short_ones(const AttentionProblem& problem, const Call& call) {
  run(problem, true, call);
}

}  // namespace foveal::gpu::forward::short_keys
