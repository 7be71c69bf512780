#include "kernels/backward/sm80/launch.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/geometry.h"
#include "core/score_options.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/backward/launch.h"
#include "kernels/backward/sm80/mask_gradient.h"
#include "kernels/backward/sm80/params.h"
#include "kernels/backward/sm80/query_sums.h"
#include "kernels/backward/sm80/streamed_terms.h"
#include "kernels/common/block_count.h"
#include "kernels/common/route.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"
#include "kernels/common/target.h"
#include "kernels/masks/pair_bits.h"
#include "kernels/masks/tile_meetings.h"
#include "kernels/plan/work.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::backward::sm80 {
namespace {

constexpr int kFewestSplitSteps = 16;
constexpr int kFewestSinglePassKeys = 512;
constexpr int kFewestSinglePassWaves = 3;

enum class Scores : std::uint8_t { kExact, kRounded };

int width_of(const AttentionProblem& problem) {
  const auto width = static_cast<unsigned>(std::max({problem.head_dim, problem.value_dim, 64}));
  return static_cast<int>(std::bit_ceil(width));
}

RowsShape owned_shape(const AttentionProblem& problem, bool owns_keys) {
  return owns_keys ? problem.k_shape() : problem.q_shape();
}

TokenRange all_tiles(const AttentionProblem& problem, bool owns_keys, int tile_rows = kTileRows) {
  const bool packed = (owns_keys ? problem.cu_seqlens_k : problem.cu_seqlens_q).present();
  const int tiles = ceil_div(owned_shape(problem, owns_keys).tokens, tile_rows);
  return {0, packed ? tiles + problem.batch : tiles};
}

void number_items(Params& params, bool owns_keys, TokenRange tiles) {
  const RowsShape shape = owned_shape(params.problem, owns_keys);
  params.heads = Divisor(shape.heads);
  params.first_tile = tiles.first;
  params.tiles = Divisor(tiles.count);
  params.items =
      block_count(std::int64_t{shape.batch} * shape.heads * params.splits.value() * tiles.count);
}

void launch_tiles(Params params, bool owns_keys, TokenRange tiles, void* stream,
                  int most_blocks = std::numeric_limits<int>::max()) {
  number_items(params, owns_keys, tiles);
  const int blocks = std::min(params.items, most_blocks);
  const int width = width_of(params.problem);
  if (width == 64) {
    launch_instance<64>(owns_keys, params, blocks, stream);
  } else if (width == 128) {
    launch_instance<128>(owns_keys, params, blocks, stream);
  } else {
    launch_instance<256>(owns_keys, params, blocks, stream);
  }
}

// When few tiles meet many tokens, as in cross-attention, several blocks share each tile's steps.
int choose_splits(const AttentionProblem& problem, bool owns_keys, const Target& target) {
  const RowsShape owned = owned_shape(problem, owns_keys);
  const RowsShape streamed = owned_shape(problem, !owns_keys);
  const std::int64_t blocks =
      std::int64_t{owned.batch} * owned.heads * ceil_div(owned.tokens, kTileRows);
  const std::int64_t steps = streamed.rows() / problem.batch / problem.kv_heads / kStepRows;
  const int widths = problem.head_dim + (owns_keys ? problem.value_dim : 0);
  const plan::Splitting splitting{blocks, steps,
                                  spare_bytes(problem) / (4 * owned.rows() * widths)};
  const int resident = target.resident_blocks(most_shared_bytes(width_of(problem)), 2);
  return splitting.to_fill(std::int64_t{resident} * target.num_sms, kFewestSplitSteps);
}

// Zeros, since no block writes the rows outside every sequence.
Rows room_for_splits(RowsShape shape, int splits, const Context& context) {
  shape.batch *= splits;
  const Rows rows = scratch_rows(context, DType::float32, shape);
  clear(rows.data, shape.rows() * shape.width / 4, context.stream);
  return rows;
}

// `params` lacks only what depends on the side and its tiles.
void run_side(Params params, bool owns_keys, const Target& target, const Context& context) {
  const AttentionProblem& problem = params.problem;
  const RowsShape shape = owned_shape(problem, owns_keys);
  const Side results = params.results;
  const int splits = choose_splits(problem, owns_keys, target);
  trace::RouteScope::note_plan({{"splits", splits}});
  params.splits = Divisor(splits);
  params.split_batches = shape.batch;
  if (splits > 1) {
    params.results.scored = room_for_splits(shape, splits, context);
    if (owns_keys) params.results.valued = room_for_splits(problem.v_shape(), splits, context);
  }

  if (problem.blocks.present() || problem.mask.data != nullptr) {
    const int tiles = ceil_div(shape.tokens, kTileRows);
    const PairDigest digest(problem, owns_keys, context);
    for (int first = 0; first < tiles; first += digest.band_tiles()) {
      const TokenRange band{first, std::min(digest.band_tiles(), tiles - first)};
      params.pairs = digest.find_bits(band, context.stream);
      launch_tiles(params, owns_keys, band, context.stream);
    }
  } else {
    launch_tiles(params, owns_keys, all_tiles(problem, owns_keys), context.stream);
  }

  if (splits == 1) return;
  add_splits(params.results.scored, splits, results.scored, shape, context.stream);
  if (owns_keys) {
    add_splits(params.results.valued, splits, results.valued, problem.v_shape(), context.stream);
  }
}

// Calls `run` with each side's parameters and whether it owns keys, in the order that they need.
// The mask's gradient follows.
template <class Run>
void for_each_side(const BackwardPasses& problem, const StreamedTerms& streamed_terms,
                   Scores scores, const Call& call, const Run& run) {
  const AttentionProblem& attention = problem.attention;
  const auto scale = tile::LogitScale::of(attention.options);
  const bool biased = attention.mask.is_additive();
  const Side queries{attention.q, problem.d_out};
  const Side keys{attention.k, attention.v};
  Params params{.problem = attention,
                .owned = queries,
                .streamed = keys,
                .results = {problem.gradients.q},
                .terms = problem.terms,
                .streamed_terms = streamed_terms,
                .d_lse = problem.d_lse,
                .sink_shares = problem.sink_shares,
                .lifts = problem.lifts,
                .scale = scale,
                .rounds_scores = scores == Scores::kRounded,
                .plain_logits = scores == Scores::kExact && !scale.capped() && !biased &&
                                !attention.options.alibi.present(),
                .group = Divisor(attention.heads / attention.kv_heads)};
  run(params, false);

  params.owned = keys;
  params.streamed = queries;
  params.results = {problem.gradients.k, problem.gradients.v};
  run(params, true);

  if (problem.d_mask.data != nullptr) launch_mask_gradient(problem, streamed_terms, call);
}

template <Scores kScores>
void launch(const BackwardPasses& passes, const Call& call) {
  const auto run = [&](const Params& params, bool owns_keys) {
    run_side(params, owns_keys, call.target, call.context);
  };
  for_each_side(passes, stream_terms(passes, passes.terms, false, call.context), kScores, call,
                run);
}

// Five products in place of seven repay the sums' trips through memory if a query meets many keys.
// With heads of 64 the two passes are faster. Each multiprocessor takes one block at a time, so
// there must be several for each.
bool single_pass_fits(const BackwardPasses& passes, const Target& target) {
  const AttentionProblem& problem = passes.attention;
  const std::int64_t all_keys = problem.k_shape().rows();
  const std::int64_t lines =
      std::max(std::int64_t{problem.batch} * problem.kv_heads, std::int64_t{1});
  return width_of(problem) == kSinglePassWidth &&
         std::min(all_keys / lines, most_keys_seen(problem.options, 1)) >= kFewestSinglePassKeys &&
         all_keys / kSinglePassKeys >= std::int64_t{kFewestSinglePassWaves} * target.num_sms;
}

void run_single_pass(const BackwardPasses& passes, const Call& call) {
  const AttentionProblem& problem = passes.attention;
  const QuerySums sums = new_query_sums(problem, call.context);
  const auto run = [&](Params params, bool owns_keys) {
    if (!owns_keys) return;
    params.query_sums = sums;
    const TokenRange tiles = all_tiles(problem, true, kSinglePassKeys);
    number_items(params, true, tiles);
    const bool uneven = problem.options.window_right < kUnbounded;
    params.tail_lines = Divisor(
        plan::tail_units(uneven, 2 * call.target.num_sms, params.items / tiles.count, tiles.count));
    launch_single_pass(params, call.context.stream);
  };
  for_each_side(passes, stream_terms(passes, passes.terms, false, call.context), Scores::kExact,
                call, run);
  deliver(sums, passes, call.context.stream);
  launch_after_hopper(passes, {}, call);
}

using enum Needs;

}  // namespace

const Route<BackwardPasses> kSinglePass{
    "backward/sm80/single_pass",
    causal | window | q_offset | sinks | lengths | lse | state | varlen | dropout, single_pass_fits,
    run_single_pass};

const Route<BackwardPasses> kRoute{"backward/sm80",
                                   causal | window | q_offset | softcap | sinks | lengths | lse |
                                       state | varlen | mask | bias | blocks | inner |
                                       deterministic | alibi | dropout,
                                   nullptr, launch<Scores::kExact>};

// Digests and splits would cost every call more launches, so this does without them.
void launch_after_hopper(const BackwardPasses& passes, const TileMeetings& meetings,
                         const Call& call) {
  const auto run = [&](Params params, bool owns_keys) {
    params.meetings = meetings;
    params.pairs.cell_tokens = Divisor(meetings.bits != nullptr ? 1 : kTileRows);
    launch_tiles(params, owns_keys, all_tiles(params.problem, owns_keys), call.context.stream,
                 2 * call.target.num_sms);
  };
  for_each_side(passes, stream_terms(passes, passes.terms, true, call.context), Scores::kExact,
                call, run);
}

const Route<BackwardPasses> kRoundedScores{"backward/sm80", mask | bias | lse, nullptr,
                                           launch<Scores::kRounded>};

}  // namespace foveal::gpu::backward::sm80
