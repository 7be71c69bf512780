#include "kernels/backward/sm90/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/score_options.h"
#include "core/tile_slots.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::backward::sm90 {
namespace {

using plan::Count;

// An H100's costs, in microseconds.
constexpr double kItemCost = 1.8;
constexpr double kTwoPassItemCost = 2.2;
constexpr double kLeastCompared = 40;  // below this, the estimates are too rough to choose by
constexpr double kLaunchCost = 3;
constexpr double kByteCost = 1 / 2.7e6;
constexpr double step_cost(int channels) { return 0.35 + channels * 0.0133; }

// All the blocks' chains then fit in L2, with their queries.
constexpr int kMostChainFloats = 30720;
constexpr int kMostChainKeys = 5 * kItemKeys;
constexpr int kMostParts = 32;
constexpr int kShortItemSteps = 8;
constexpr int kLongShare = 8;  // an item is long if it has this share of a block's steps
// Items of unequal length run longest first at the end: for two thirds of a round, or for up to two
// rounds if L2 holds their units. See backward-gqa-causal and backward-flex-alibi.
constexpr Count kTailBytes = 64 << 20;

bool is_uneven(const AttentionProblem& problem) {
  return problem.options.window_right != kUnbounded || problem.blocks.present() ||
         problem.mask.strides.token != 0;
}

// The items of a typical sequence's KV head.
struct Unit {
  double count;
  double items;
  double mean_steps;
  double most_steps;
  bool equal;

  Unit(const AttentionProblem& problem, int item_keys) {
    const Count queries = plan::typical_tokens(problem, problem.cu_seqlens_q, problem.q_tokens);
    const Count keys = plan::typical_tokens(problem, problem.cu_seqlens_k, problem.kv_tokens);
    const BlockPattern& blocks = problem.blocks;
    Count reach = std::min(queries, most_keys_seen(problem.options, item_keys));
    if (blocks.present()) {
      const Count entries = blocks.list_length / (blocks.indptr.present() ? blocks.rows : 1);
      reach = std::min(reach, (entries + 1) * std::max(blocks.block_keys, kTileTokens));
    }
    const int group = problem.heads / problem.kv_heads;
    const bool triangular = problem.options.window_right != kUnbounded || blocks.present();
    const auto tiles = static_cast<double>(ceil_div<Count>(reach, kTileTokens));
    // The share of the longest item's queries that the mean one lacks.
    const double lacking =
        triangular ? 0.5 * static_cast<double>(std::min(std::min(reach, keys), queries)) /
                         static_cast<double>(queries)
                   : 0;
    count = static_cast<double>(problem.batch) * problem.kv_heads;
    items = static_cast<double>(ceil_div<Count>(keys, item_keys));
    most_steps = group * tiles * (problem.cu_seqlens_q.present() && problem.batch > 1 ? 2 : 1);
    mean_steps = group * tiles * (1 - lacking);
    equal = lacking < 0.1 && !problem.is_ragged();
  }
};

// For `count` tasks, which `workers` take longest first.
double makespan(double count, double mean, double longest, bool equal, int workers) {
  if (equal) return std::ceil(count / workers) * mean;
  return std::max(count * mean / workers + 0.25 * mean, longest);
}

double elements(const RowsShape& shape) { return static_cast<double>(shape.rows()) * shape.width; }

}  // namespace

bool has_score_options(const AttentionProblem& problem) {
  return problem.options.softcap > 0 || problem.options.alibi.present() ||
         problem.dropout.present();
}

bool is_general(const AttentionProblem& problem) {
  return has_score_options(problem) || problem.mask.data != nullptr || problem.blocks.present();
}

int one_pass_channels(const AttentionProblem& problem) {
  const int widest = std::max(problem.head_dim, problem.value_dim);
  return widest > 64 && widest <= 80 && !is_general(problem) ? 80 : round_up(widest, 32);
}

TileSlots query_slots(const AttentionProblem& problem) {
  return {problem.cu_seqlens_q, problem.batch, problem.q_tokens, kTileTokens};
}

TileSlots key_slots(const AttentionProblem& problem, int tile_keys) {
  return {problem.cu_seqlens_k, problem.batch, problem.kv_tokens, tile_keys};
}

OnePassPlan plan_one_pass(const AttentionProblem& problem, int num_sms) {
  const int channels = one_pass_channels(problem);
  const double step = step_cost(channels);
  const Unit unit(problem, kItemKeys);
  // A chain's last item goes through every tile of queries, which lists do not name.
  OnePassPlan best{.chains = {.most_keys = problem.blocks.present() ? -1 : kItemKeys}};
  best.all_chained = best.chains.take(problem.q_tokens, problem.kv_tokens);
  const double sums_cost =
      best.all_chained ? 0 : 2 * kLaunchCost + 10 * elements(problem.q_shape()) * kByteCost;

  const double part_cost =
      8 * (elements(problem.k_shape()) + elements(problem.v_shape())) * kByteCost;
  const Count most_parts = std::min<Count>(
      kMostParts,
      plan::typical_tokens(problem, problem.cu_seqlens_q, problem.q_tokens) / kItemKeys);
  for (int parts = 1; parts == 1 || parts <= most_parts; ++parts) {
    const double cost =
        sums_cost + (parts > 1 ? kLaunchCost + parts * part_cost : 0) +
        makespan(unit.count * unit.items * parts, unit.mean_steps / parts * step + kItemCost,
                 unit.most_steps / parts * step + kItemCost, unit.equal, num_sms);
    if (parts > 1 && cost >= 0.97 * best.microseconds) continue;
    best.parts = parts;
    best.microseconds = cost;
  }
  if (best.all_chained || problem.blocks.present() || channels == kMostPairedHead) return best;

  OnePassPlan chained{.chain_tiles = kMostChainFloats / (kTileTokens * channels)};
  chained.chains = {kMostChainKeys,
                    chained.chain_tiles / (problem.heads / problem.kv_heads) * kTileTokens};
  chained.all_chained = chained.chains.take(problem.q_tokens, problem.kv_tokens);
  if (!chained.all_chained) return best;
  const double chain = unit.items * (unit.mean_steps * step + kItemCost);
  chained.microseconds =
      makespan(unit.count, chain, unit.equal ? chain : 2 * chain, unit.equal, num_sms);
  return chained.microseconds < best.microseconds ? chained : best;
}

void order_items(OnePassParams& params, const OnePassPlan& plan, int num_sms) {
  const AttentionProblem& problem = params.problem;
  params.key_slots = key_slots(problem, plan.all_chained ? problem.kv_tokens : kItemKeys);
  const int units = params.key_slots.entries() * problem.kv_heads;
  const int slots = params.key_slots.entry_slots().value();
  const Unit unit(problem, kItemKeys);
  const bool short_items = unit.mean_steps <= kShortItemSteps * plan.parts;
  // Under a mask, the first keys are often those that every query sees.
  const int lead = problem.blocks.present() && slots > 1 ? 1 : 0;

  const int unit_items = slots * plan.parts;
  const Count unit_bytes = Count{8} * params.group_heads * problem.q_tokens * problem.head_dim;
  const Count tail_items = std::clamp<Count>(kTailBytes / unit_bytes * unit_items,
                                             ceil_div(2 * num_sms, 3), Count{2} * num_sms);
  // Short packed sequences go with all their heads, whose rows are neighbours in memory.
  const int tail_units =
      problem.cu_seqlens_k.present() && short_items
          ? units
          : plan::tail_units<Count>(is_uneven(problem), tail_items, units, unit_items);
  params.order = {lead * units, Divisor(slots - lead), units - tail_units, Divisor(tail_units)};
  params.chains = plan.chains;
  params.tickets = units * unit_items;
  if (problem.cu_seqlens_q.present() && problem.batch > 1 && !short_items) {
    const double block_steps = unit.count * unit.items * unit.mean_steps / num_sms;
    params.order.second_round = params.tickets;
    params.order.long_queries = static_cast<int>(std::min<double>(
        block_steps / kLongShare / params.group_heads * plan.parts * kTileTokens, kMaxTokens));
    params.tickets *= 2;
  }
  params.blocks = std::min(params.tickets, num_sms);
  // Finding a packed sequence takes longer than a short item, so most tickets are dealt, which a
  // planner looks up many at a time. The others even out the end.
  const int rounds = ceil_div(params.tickets, params.blocks);
  if (short_items && problem.cu_seqlens_k.present()) params.dealt_rounds = rounds - rounds / 6;
  params.walk_heads = Divisor(params.meetings.heads > 1 ? 1 : params.group_heads);
  params.kv_heads = Divisor(problem.kv_heads);
  params.parts = Divisor(plan.parts);
}

bool two_passes_are_faster(const AttentionProblem& problem, const OnePassPlan& plan, int num_sms) {
  const double pair = std::max(problem.head_dim, problem.value_dim) > 64 ? 1.28 : 0.8;
  const Unit unit(problem, kTileTokens);
  const double key_items = unit.count * unit.items;
  const double items =
      key_items + static_cast<double>(query_slots(problem).count()) * problem.heads;
  // Two blocks share an SM, and those that own keys have four of a pair's seven products.
  const double microseconds =
      std::max((key_items * unit.mean_steps * pair + items * kTwoPassItemCost) / num_sms,
               unit.most_steps * pair * 8 / 7);
  // A group's sums of d_q crowd L2. Only parts can even out the columns of a pattern.
  const double handicap = problem.heads > problem.kv_heads ? 1.07 : 0.95;
  return plan.microseconds > kLeastCompared && microseconds < handicap * plan.microseconds &&
         (plan.parts == 1 || !problem.blocks.present());
}

}  // namespace foveal::gpu::backward::sm90
