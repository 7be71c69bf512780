#include "kernels/delta/chunked/launch.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/delta_saved.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"
#include "kernels/common/aligned_gradients.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/plan.h"
#include "kernels/delta/chunked/records.h"
#include "kernels/delta/launch.h"

namespace foveal::gpu::delta::chunked {
namespace {

// Shorter slices cannot pay for their starts.
constexpr int kLeastSliceTokens = 64;

Work work_of(const Params& params, const Target& target, const Kernels& kernels) {
  const DeltaProblem& problem = params.problem;
  const int key_blocks = ceil_div(problem.key_dim, kBlockValues);
  const int task_blocks = problem.value_heads * value_blocks(problem);
  const std::int64_t tokens = shape_of(problem, 1, 1).rows();
  // Two waves of slices can fill the SMs better than one.
  const int most_slices = task_blocks < target.num_sms ? 2 * target.num_sms / task_blocks : 0;
  Work work{.num_sms = target.num_sms,
            .unit_tokens = params.saves() ? kDeltaChunkTokens : kChunkTokens,
            .task_blocks = task_blocks,
            .map_tasks = 1 + ceil_div(key_blocks, value_blocks(problem)),
            .map_time = 0.85F,  // measured on an H100
            .most_slices =
                static_cast<int>(std::min<std::int64_t>(most_slices, tokens / kLeastSliceTokens))};
  if (kernels.describe != nullptr) kernels.describe(params, work);
  if (params.reverse) work.map_time += 0.15F;  // a forward map needs no queries
  return work;
}

Plan plan_equal(const Work& work, int sequences, int tokens) {
  const int units = work.units_of(tokens);
  Cut best;
  float least = kInfinity;
  for (int index = 0; index < kCandidates; ++index) {
    if (std::int64_t{index / 4} * sequences > work.most_slices) break;
    const Cut cut = candidate(index, units, work);
    Estimate estimate(work, cut);
    estimate.add(units, sequences);
    if (const float time = estimate.time(); time < least) {
      best = cut;
      least = time;
    }
  }
  if (best.halves(units)) return {.work = work, .opening_tasks = 2 * sequences, .halves = true};
  const int slices = best.slices_of(units);
  if (slices == 0) return {.work = work, .opening_tasks = sequences};
  return {.work = work,
          .opening_tasks = sequences * (1 + (slices - 1) * work.map_tasks),
          .closing_tasks = sequences * slices,
          .chains = sequences,
          .slices = slices,
          .first_share = static_cast<float>(best.first_units) / static_cast<float>(units)};
}

Plan plan_of(const DeltaProblem& problem, Work work, const Context& context) {
  const int sequences = problem.sequences;
  if (!problem.packed() || sequences == 1) return plan_equal(work, sequences, problem.tokens);
  // No sequence gains from more blocks unless one with all the tokens would.
  const Plan longest = plan_equal(work, 1, problem.tokens);
  const int wave = work.num_sms / work.task_blocks;
  if (longest.slices == 0) work.most_slices = 0;
  Plan plan{.work = work, .opening_tasks = sequences};
  // In one wave of whole sequences, the order does not matter.
  if (longest.opening_tasks == 1 && longest.slices == 0 && sequences <= wave) return plan;
  const int most_halved = work.half_time < 1 ? std::min(sequences, wave / 2) : 0;
  plan.opening_tasks += std::max((work.most_slices - 1) * work.map_tasks, most_halved);
  plan.closing_tasks = work.most_slices;
  plan.chains = std::min({sequences, work.most_slices, wave});
  plan.tasks = scratch<Task>(context, plan.opening_tasks + plan.closing_tasks + plan.chains);
  plan.chain_list = reinterpret_cast<Chain*>(plan.tasks + plan.opening_tasks + plan.closing_tasks);
  return plan;
}

void add_slice_scratch(Params& params, const Context& context) {
  const DeltaProblem& problem = params.problem;
  const int slots = params.plan.closing_tasks;
  const int squares = ceil_div(problem.key_dim, kSquareSide);
  WideSquares& starts = params.starts;
  starts = {nullptr, problem.value_heads, ceil_div(problem.value_dim, kSquareSide), squares};
  starts.data = scratch<WideSquare>(context, starts.count(slots));
  const std::int64_t count = state_squares(problem, problem.key_dim).count(slots);
  auto* const data = scratch<Square>(context, 2 * count);
  params.transitions[0] = state_squares(problem, problem.key_dim, data);
  params.transitions[1] = state_squares(problem, problem.key_dim, data + count);
}

void launch_portable_pass(const Params& params, void* stream) {
  const bool per_channel = params.problem.gate.per_channel;
  if (params.reverse) {
    (per_channel ? sm80::launch_pass<true, true> : sm80::launch_pass<false, true>)(params, stream);
  } else {
    (per_channel ? sm80::launch_pass<true, false> : sm80::launch_pass<false, false>)(params,
                                                                                     stream);
  }
}

void launch_sm80(const DeltaProblem& problem, const Call& call) {
  launch(problem, call, sm80::kKernels);
}

using enum Needs;

}  // namespace

const Kernels sm80::kKernels{launch_portable_pass, nullptr};

const Route<DeltaProblem> kSm80{"delta/chunked/sm80",
                                varlen | activations | channel_decay | state_slots | chunk_states,
                                fits, launch_sm80};

bool takes(const DeltaProblem& problem) {
  constexpr int kMostStates = std::numeric_limits<int>::max() / 4;  // so that blocks can be counted
  const std::int64_t states = std::int64_t{problem.sequences} * problem.value_heads;
  return is_chunkable(problem) && problem.tokens > 0 && states > 0 && states <= kMostStates;
}

bool fits(const DeltaProblem& problem, const Target& /*target*/) {
  const int longest = problem.packed() ? problem.tokens - problem.sequences + 1 : problem.tokens;
  const bool gains =
      longest > kChunkTokens && problem.out.dtype == problem.q.dtype &&
      is_mappable(problem.out, shape_of(problem, problem.value_heads, problem.value_dim));
  return takes(problem) && (gains || problem.saved != nullptr);
}

DeltaProblem with_aligned_inputs(DeltaProblem problem, const Context& context) {
  const auto align = [&](Rows& rows, int heads, int width) {
    rows = mappable(rows, shape_of(problem, heads, width), context);
  };
  align(problem.q, problem.heads, problem.key_dim);
  align(problem.k, problem.heads, problem.key_dim);
  align(problem.v, problem.value_heads, problem.value_dim);
  if (problem.gate.per_channel) align(problem.g, problem.value_heads, problem.key_dim);
  return problem;
}

void scan(Params params, const Call& call, const Kernels& kernels) {
  const Context& context = call.context;
  params.plan = plan_of(params.problem, work_of(params, call.target, kernels), context);
  const bool may_cut = params.plan.closing_tasks > 0;
  trace::RouteScope::note_plan({{"slices", params.plan.closing_tasks}});
  if (may_cut) add_slice_scratch(params, context);

  if (params.plan.tasks != nullptr) launch_plan(params, context.stream);
  kernels.launch_pass(params, context.stream);
  if (!may_cut) return;
  launch_compose(params, call.target, context.stream);
  params.pass = Pass::closing;
  kernels.launch_pass(params, context.stream);
}

void launch(const DeltaProblem& problem, const Call& call, const Kernels& kernels) {
  const Context& context = call.context;
  Params params{.problem = with_aligned_inputs(problem, context), .saved = saved_squares(problem)};
  const ResultRows out(problem.out, shape_of(problem, problem.value_heads, problem.value_dim),
                       context);
  params.problem.out = out.rows();
  scan(params, call, kernels);
  out.deliver(context);
  audit::launch(problem, {call.log, audit::Start::early, call.target.num_sms, context.stream});
}

}  // namespace foveal::gpu::delta::chunked
