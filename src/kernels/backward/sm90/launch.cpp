#include <algorithm>
#include <bit>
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
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/marks.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/query_sums.h"
#include "kernels/common/alignment.h"
#include "kernels/common/route.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sm90/key_map.h"
#include "kernels/common/sums.h"
#include "kernels/masks/tile_marks.h"
#include "kernels/plan/work.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::backward::sm90 {
namespace {

// Items of unequal length run longest first at the end, for this many thirds of a round. More
// would spread the work over too many heads for L2; see backward-gqa-causal.
constexpr int kTailThirds = 2;
// With fewer rounds than this the queries are cut into parts, each of at least so many steps.
constexpr int kLeastWaves = 3;  // twice that if items are of unequal length
constexpr int kLeastPartSteps = 16;

int tile_channels(const AttentionProblem& problem) {
  const auto widest = static_cast<unsigned>(std::max({problem.head_dim, problem.value_dim, 64}));
  return static_cast<int>(std::bit_ceil(widest));
}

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

TileSlots query_slots(const AttentionProblem& problem) {
  return {problem.cu_seqlens_q, problem.batch, problem.q_tokens, kTileTokens};
}

TileSlots key_slots(const AttentionProblem& problem, int tile_keys) {
  return {problem.cu_seqlens_k, problem.batch, problem.kv_tokens, tile_keys};
}

Params common_params(const BackwardProblem& problem, const RowTerms& terms, int tile_keys) {
  const AttentionProblem& attention = problem.attention;
  return {.query_tiles = query_maps(problem, kTileTokens),
          .key_tiles = key_maps(attention, kTileTokens),
          .problem = attention,
          .gradients = problem.gradients,
          .terms = terms,
          .scale = tile::LogitScale::of(attention.options),
          .query_slots = query_slots(attention),
          .key_slots = key_slots(attention, tile_keys),
          .group_heads = attention.heads / attention.kv_heads};
}

void run_two_passes(const BackwardProblem& problem, const RowTerms& terms, const TileMarks& marks,
                    const Context& context) {
  const AttentionProblem& attention = problem.attention;
  TwoPassParams params{common_params(problem, terms, kTileTokens)};
  params.query_pieces = query_maps(problem, kPieceTokens);
  params.key_pieces = key_maps(attention, kPieceTokens);
  params.key_items = static_cast<int>(params.key_slots.count()) * attention.kv_heads;
  params.query_items = static_cast<int>(params.query_slots.count()) * attention.heads;
  params.marks = marks;
  const int channels = tile_channels(attention);
  if (channels == 64) {
    launch_two_passes<64>(params, context.stream);
  } else if (channels == 128) {
    launch_two_passes<128>(params, context.stream);
  } else {
    launch_two_passes<256>(params, context.stream);
  }
}

bool is_uneven(const AttentionProblem& problem) {
  return problem.options.window_right != kUnbounded;
}

int choose_parts(const OnePassParams& params, int key_items, int num_sms) {
  const AttentionProblem& problem = params.problem;
  const int tiles = static_cast<int>(params.query_slots.count() / problem.batch);
  const auto steps = std::int64_t{tiles} * params.group_heads;
  const int wanted = (is_uneven(problem) ? 2 : 1) * kLeastWaves * num_sms;
  return plan::Splitting{key_items, steps, tiles}.to_fill(std::int64_t{wanted} + key_items - 1,
                                                          kLeastPartSteps);
}

void plan_items(OnePassParams& params, int num_sms) {
  const int units = params.key_slots.entries() * params.problem.kv_heads;
  const int unit_items = params.key_slots.entry_slots().value();
  const int parts = choose_parts(params, units * unit_items, num_sms);
  const int tail_units = plan::tail_units(is_uneven(params.problem), kTailThirds * num_sms, units,
                                          3 * unit_items * parts);
  trace::RouteScope::note_plan({{"splits", parts}});
  params.items = units * unit_items * parts;
  params.blocks = std::min(params.items, num_sms);
  params.first_tail_unit = units - tail_units;
  params.tail_units = Divisor(tail_units);
  params.kv_heads = Divisor(params.problem.kv_heads);
  params.parts = Divisor(parts);
}

void run_one_pass(const BackwardProblem& problem, const RowTerms& terms, int num_sms,
                  const Context& context) {
  const AttentionProblem& attention = problem.attention;
  OnePassParams params{common_params(problem, terms, OnePassParams::kWarpgroups * kTileTokens)};
  plan_items(params, num_sms);
  const int parts = params.parts.value();
  const RowsShape k_shape = attention.k_shape();
  const RowsShape v_shape = attention.v_shape();

  // One allocation holds the sums of d_q, the parts of d_k and d_v, and the counter.
  params.sums = {.tile_floats = kTileTokens * tile_channels(attention),
                 .slots = static_cast<int>(params.query_slots.count())};
  const std::int64_t part_rows = parts > 1 ? parts * k_shape.rows() : 0;
  const std::int64_t k_start =
      std::int64_t{attention.heads} * params.sums.slots * params.sums.tile_floats;
  const std::int64_t v_start = k_start + part_rows * k_shape.width;
  const std::int64_t counter_start = v_start + part_rows * v_shape.width;
  auto* const floats = scratch<float>(context, counter_start + 4);
  params.sums.data = floats;
  params.tickets_drawn = reinterpret_cast<std::uint32_t*>(floats + counter_start);
  if (parts > 1) {
    params.gradients.k = {floats + k_start, DType::float32, k_shape.contiguous_strides()};
    params.gradients.v = {floats + v_start, DType::float32, v_shape.contiguous_strides()};
  }

  clear(floats, counter_start / 4 + 1, context.stream);
  tile_channels(attention) == 128 ? launch_one_pass<128>(params, context.stream)
                                  : launch_one_pass<64>(params, context.stream);
  store_query_sums(params, context.stream);
  if (parts > 1) {
    add_splits(params.gradients.k, parts, problem.gradients.k, k_shape, context.stream);
    add_splits(params.gradients.v, parts, problem.gradients.v, v_shape, context.stream);
  }
}

// Dense, or in blocks that are whole tiles.
bool two_passes_fit(const BackwardPasses& passes, const Target& /*target*/) {
  const AttentionProblem& attention = passes.attention;
  const BlockPattern& blocks = attention.blocks;
  const std::int64_t items = query_slots(attention).count() * attention.heads +
                             key_slots(attention, kTileTokens).count() * attention.kv_heads;
  return blocks.block_rows % kTileTokens == 0 && blocks.block_keys % kTileTokens == 0 &&
         items < kMaxTokens;
}

bool one_pass_fits(const BackwardPasses& passes, const Target& target) {
  const AttentionProblem& attention = passes.attention;
  // The sums take whole tiles, which for many short sequences would outgrow the inputs.
  const bool sums_fit = query_slots(attention).count() * kTileTokens <=
                        2 * std::int64_t{attention.q_shape().batch} * attention.q_tokens;
  return sums_fit && tile_channels(attention) <= kMostPairedHead && two_passes_fit(passes, target);
}

void launch_one(const BackwardPasses& passes, const Call& call) {
  run_one_pass(passes, passes.terms, call.target.num_sms, call.context);
  sm80::launch_after_hopper(passes, {}, call);
}

void launch_two(const BackwardPasses& passes, const Call& call) {
  const AttentionProblem& attention = passes.attention;
  const TileMarks marks =
      attention.blocks.present() ? mark_tiles(attention, passes.terms, call.context) : TileMarks{};
  run_two_passes(passes, passes.terms, marks, call.context);
  sm80::launch_after_hopper(passes, marks, call);
}

using enum Needs;

}  // namespace

const Route<BackwardPasses> kOnePass{
    "backward/sm90/one_pass",
    causal | window | q_offset | softcap | sinks | lengths | lse | state | varlen, one_pass_fits,
    launch_one};

const Route<BackwardPasses> kTwoPass{"backward/sm90/two_pass",
                                     causal | window | q_offset | softcap | sinks | lengths | lse |
                                         state | varlen | blocks | deterministic,
                                     two_passes_fit, launch_two};

}  // namespace foveal::gpu::backward::sm90
