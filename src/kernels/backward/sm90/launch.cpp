#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/block_pattern.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/backward/launch.h"
#include "kernels/backward/sm80/launch.h"
#include "kernels/backward/sm90/busy_rows.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/plan.h"
#include "kernels/backward/sm90/query_sums.h"
#include "kernels/common/alignment.h"
#include "kernels/common/route.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sm90/key_map.h"
#include "kernels/common/sums.h"
#include "kernels/masks/sm90/find_meetings.h"
#include "kernels/masks/tile_meetings.h"
#include "kernels/plan/work.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::backward::sm90 {
namespace {

PairMaps pair_maps(const Rows& scored, const RowsShape& scored_shape, const Rows& valued,
                   const RowsShape& valued_shape, int box_tokens) {
  const auto map = [&](Rows rows, const RowsShape& shape) {
    rows.strides = used_strides(rows.strides, shape);
    return key_map(rows, shape, box_tokens);
  };
  return {map(scored, scored_shape), map(valued, valued_shape)};
}

PairMaps query_maps(const BackwardProblem& problem, int box_tokens) {
  const AttentionProblem& attention = problem.attention;
  return pair_maps(attention.q, attention.q_shape(), problem.d_out, attention.out_shape(),
                   box_tokens);
}

PairMaps key_maps(const AttentionProblem& problem, int box_tokens) {
  return pair_maps(problem.k, problem.k_shape(), problem.v, problem.v_shape(), box_tokens);
}

Params common_params(const BackwardProblem& problem, const RowTerms& terms,
                     const TileMeetings& meetings) {
  const AttentionProblem& attention = problem.attention;
  return {.query_tiles = query_maps(problem, kTileTokens),
          .key_tiles = key_maps(attention, kTileTokens),
          .problem = attention,
          .gradients = problem.gradients,
          .terms = terms,
          .scale = tile::LogitScale::of(attention.options),
          .query_slots = query_slots(attention),
          .key_slots = key_slots(attention, kTileTokens),
          .group_heads = attention.heads / attention.kv_heads,
          .meetings = meetings};
}

template <bool General>
auto two_pass_launcher(const AttentionProblem& problem) {
  const int widest = std::max(problem.head_dim, problem.value_dim);
  if (widest <= 64) return launch_two_passes<64, General>;
  return widest <= 128 ? launch_two_passes<128, General> : launch_two_passes<256, General>;
}

void launch_two(const BackwardPasses& passes, const Call& call) {
  const AttentionProblem& attention = passes.attention;
  const Context& context = call.context;
  TwoPassParams params{common_params(passes, passes.terms, find_meetings(attention, 1, context))};
  params.query_pieces = query_maps(passes, kPieceTokens);
  params.key_pieces = key_maps(attention, kPieceTokens);
  params.key_items = static_cast<int>(params.key_slots.count()) * attention.kv_heads;
  params.query_items = static_cast<int>(params.query_slots.count()) * attention.heads;
  if (params.meetings.present()) params.busy = find_busy_rows(attention, passes.terms, context);
  const BlockPattern& blocks = attention.blocks;
  params.pads_tiles = blocks.key_sizes.present() && blocks.block_keys % kTileTokens == 0;
  if (params.pads_tiles) params.block_tiles = Divisor(blocks.block_keys / kTileTokens);

  const bool general = has_score_options(attention) || params.meetings.bits != nullptr;
  const auto launch =
      general ? two_pass_launcher<true>(attention) : two_pass_launcher<false>(attention);
  launch(params, context.stream);
  sm80::launch_after_hopper(passes, params.meetings, call);
}

// One allocation holds the parts of d_k and d_v, the sums of d_q, and the counter.
void find_room(OnePassParams& params, const OnePassPlan& plan, const Context& context) {
  const AttentionProblem& problem = params.problem;
  const RowsShape k_shape = problem.k_shape();
  const RowsShape v_shape = problem.v_shape();
  const int tile_floats = kTileTokens * kItemTiles * sum_channels(one_pass_channels(problem));
  const auto slots = static_cast<int>(params.query_slots.count());
  const std::int64_t part_rows = plan.parts > 1 ? plan.parts * k_shape.rows() : 0;
  const std::int64_t v_start = part_rows * k_shape.width;
  const std::int64_t sums_start = v_start + part_rows * v_shape.width;
  const std::int64_t chains_start =
      sums_start + (plan.all_chained ? 0 : std::int64_t{problem.heads} * slots * tile_floats);
  const std::int64_t counter_start =
      chains_start + std::int64_t{params.blocks} * plan.chain_tiles * tile_floats;
  auto* const floats = scratch<float>(context, counter_start + 1);
  params.sums = {plan.all_chained ? nullptr : floats + sums_start, tile_floats, slots};
  params.chain_sums = {floats + chains_start, tile_floats, plan.chain_tiles};
  params.tickets_drawn = reinterpret_cast<std::uint32_t*>(floats + counter_start);
  if (plan.parts == 1) return;
  params.gradients.k = {floats, DType::float32, k_shape.contiguous_strides()};
  params.gradients.v = {floats + v_start, DType::float32, v_shape.contiguous_strides()};
  // No item writes the keys outside every sequence.
  if (plan::has_ragged_keys(problem)) clear(floats, sums_start / 4, context.stream);
}

template <bool General>
auto one_pass_launcher(const AttentionProblem& problem) {
  const int channels = one_pass_channels(problem);
  if (channels == 32) return launch_one_pass<32, General>;
  if (channels == 64) return launch_one_pass<64, General>;
  if (channels == 80) return launch_one_pass<80, false>;
  return channels == 96 ? launch_one_pass<96, General> : launch_one_pass<128, General>;
}

void launch_one(const BackwardPasses& passes, const Call& call) {
  const AttentionProblem& attention = passes.attention;
  const Context& context = call.context;
  const OnePassPlan plan = plan_one_pass(attention, call.target.num_sms);
  trace::RouteScope::note_plan({{"splits", plan.parts}, {"chain_tiles", plan.chain_tiles}});
  OnePassParams params{
      common_params(passes, passes.terms, find_meetings(attention, kItemTiles, context))};
  order_items(params, plan, call.target.num_sms);
  find_room(params, plan, context);

  clear_query_sums(params, context.stream);
  const auto launch = is_general(attention) ? one_pass_launcher<true>(attention)
                                            : one_pass_launcher<false>(attention);
  launch(params, context.stream);
  const Span all{0, attention.q_tokens};
  const bool all_count =
      !attention.is_ragged() && Sides::of(attention, 0).queries.counted.size() == all.size();
  if (!plan.all_chained || !all_count) store_query_sums(params, context.stream);
  if (plan.parts > 1) {
    add_splits(params.gradients.k, plan.parts, passes.gradients.k, attention.k_shape(),
               context.stream);
    add_splits(params.gradients.v, plan.parts, passes.gradients.v, attention.v_shape(),
               context.stream);
  }
  sm80::launch_after_hopper(passes, params.meetings, call);
}

void launch_tiles(const BackwardPasses& passes, const Call& call) {
  const AttentionProblem& attention = passes.attention;
  const TileMeetings meetings = find_meetings(attention, 1, call.context);
  launch_one_tile({common_params(passes, passes.terms, meetings), Divisor(attention.heads)},
                  call.context.stream);
  sm80::launch_after_hopper(passes, meetings, call);
}

bool has_bias(const AttentionProblem& problem) { return problem.mask.is_additive(); }

// What every kernel asks.
bool kernels_fit(const AttentionProblem& problem) {
  if (problem.batch == 0 || problem.q_shape().rows() == 0 || problem.k_shape().rows() == 0) {
    return false;
  }
  const ScoreOptions& options = problem.options;
  if (options.softcap > 0 &&
      (has_bias(problem) || options.alibi.present() || problem.dropout.present())) {
    return false;
  }
  const std::int64_t items = query_slots(problem).count() * problem.heads +
                             key_slots(problem, kTileTokens).count() * problem.kv_heads;
  return items < kMaxTokens && meetings_fit(problem);
}

bool one_tile_fits(const BackwardPasses& passes, const Target& /*target*/) {
  const AttentionProblem& problem = passes.attention;
  return std::max(problem.q_tokens, problem.kv_tokens) <= kTileTokens &&
         std::max(problem.head_dim, problem.value_dim) <= kMostNarrowHead &&
         problem.heads == problem.kv_heads && kernels_fit(problem);
}

bool two_passes_fit(const BackwardPasses& passes, const Target& /*target*/) {
  return kernels_fit(passes.attention);
}

bool one_pass_fits(const BackwardPasses& passes, const Target& target) {
  const AttentionProblem& problem = passes.attention;
  if (std::max(problem.head_dim, problem.value_dim) > kMostPairedHead || !kernels_fit(problem)) {
    return false;
  }
  // An item would multiply tiles of keys that only its other half chose, or that are padding.
  const BlockPattern& blocks = problem.blocks;
  if (blocks.present() && has_whole_tiles(blocks) &&
      (blocks.block_keys % kItemKeys != 0 || blocks.key_sizes.present())) {
    return false;
  }
  const OnePassPlan plan = plan_one_pass(problem, target.num_sms);
  if (!has_bias(problem) && two_passes_are_faster(problem, plan, target.num_sms)) return false;
  // The sums take whole tiles, which for many short sequences would outgrow the inputs.
  return plan.all_chained || query_slots(problem).count() * kTileTokens <=
                                 4 * std::int64_t{problem.q_shape().batch} * problem.q_tokens;
}

using enum Needs;

constexpr Needs kAllKnow =
    causal | window | q_offset | softcap | sinks | lengths | lse | state | mask | alibi | dropout;

}  // namespace

const Route<BackwardPasses> kOneTile{"backward/sm90/one_tile", kAllKnow | bias | deterministic,
                                     one_tile_fits, launch_tiles};

const Route<BackwardPasses> kOnePass{
    "backward/sm90/one_pass", kAllKnow | varlen | blocks | inner | bias, one_pass_fits, launch_one};

const Route<BackwardPasses> kTwoPass{"backward/sm90/two_pass",
                                     kAllKnow | varlen | blocks | inner | deterministic,
                                     two_passes_fit, launch_two};

}  // namespace foveal::gpu::backward::sm90
