#include "kernels/latent/launch.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/latent_problem.h"
#include "core/trace.h"
#include "kernels/common/alignment.h"
#include "kernels/common/scratch.h"
#include "kernels/latent/params.h"
#include "kernels/latent/sm80/formats.h"

namespace foveal::gpu::latent {
namespace {

constexpr int kMostNarrowRows = 4 * kRowStep;
constexpr int kBlockSharedBytes = 99 * 1024;  // at most, of a narrow tile

bool any_source(const LatentProblem& problem, auto predicate) {
  return std::any_of(problem.sources.begin(), problem.sources.begin() + problem.source_count,
                     predicate);
}

// Tokens share a tile only if they see nearly the same rows, in the same order.
void plan_tiles(Params& params, int most_rows) {
  const LatentProblem& problem = params.problem;
  const PagedBatch& batch = problem.sources[0].batch;
  const int head_sets = ceil_div(problem.heads, most_rows);
  const int tile_heads = ceil_div(problem.heads, head_sets);
  int tokens = 1;
  if (!problem.batch_invariant &&
      !any_source(problem, [](const LatentKeys& keys) { return keys.lists.present(); })) {
    const int usual = ceil_div(batch.tokens, std::max(batch.requests, 1));
    tokens = ceil_div(usual, ceil_div(usual, most_rows / tile_heads));
  }
  const auto rows = static_cast<unsigned>(std::max(tokens * tile_heads, kRowStep));
  params.tile_rows = static_cast<int>(std::bit_ceil(rows));
  params.tile_heads = Divisor(tile_heads);
  params.unit_tokens = Divisor(tokens);
  params.head_sets = Divisor(head_sets);
}

// If units are alike, a whole number of shares for each saves partial results. That is worth a few
// idle blocks.
int aligned_shares(int room, int units) {
  constexpr double kLeastUse = 0.9;
  const int shares = units <= room ? room / units * units : units / ceil_div(units, room);
  return shares >= kLeastUse * room && (units <= room || units % shares == 0) ? shares : room;
}

// Lists and short windows take about as long whatever the lengths are.
int regular_cost(const Params& params) {
  constexpr int kShortWindow = 1024;
  const LatentProblem& problem = params.problem;
  if (problem.sources[0].batch.cu_seqlens_q.present()) return 0;
  int cost = kUnitCost;
  for (int i = 0; i < problem.source_count; ++i) {
    const LatentKeys& keys = problem.sources[i];
    const std::int64_t window =
        std::int64_t{keys.window_left} + keys.window_right + params.unit_tokens.value();
    if (!keys.lists.present() && window > kShortWindow) return 0;
    cost +=
        ceil_div(keys.lists.present() ? keys.lists.length : static_cast<int>(window), kStepKeys);
  }
  return std::int64_t{cost} * problem.tokens() < kMaxTokens ? cost : 0;
}

void plan_shares(Params& params, const Target& target) {
  const PagedBatch& batch = params.problem.sources[0].batch;
  const int head_sets = params.head_sets.value();
  const int units = std::max(ceil_div(batch.tokens, params.unit_tokens.value()), batch.requests);
  const int resident = params.tile_rows == kWideRows
                           ? 1
                           : target.resident_blocks(kBlockSharedBytes, kNarrowBlocksPerSm);
  params.most_shares = aligned_shares(std::max(target.num_sms * resident / head_sets, 1), units);
  params.busy_shares =
      std::min(aligned_shares(std::max(target.num_sms / head_sets, 1), units), params.most_shares);
  params.least_steps_shift = std::countr_zero(static_cast<unsigned>(params.tile_rows / kRowStep));
  params.regular_cost = regular_cost(params);
}

void allocate_partials(Params& params, const Context& context) {
  params.entries_are_tokens = params.problem.tokens() <= params.most_shares;
  const std::int64_t rows = params.partial_row(2 * params.most_shares, 0, 0);
  static_assert(sizeof(RowState) == sizeof(SplitUnit));
  constexpr int kRowSize = kLatentChannels * sizeof(float) / sizeof(RowState);
  auto* const memory = scratch<RowState>(context, rows * (kRowSize + 1) + params.most_shares);
  params.partial_values = reinterpret_cast<float*>(memory);
  params.partial_states = memory + rows * kRowSize;
  params.split_units = reinterpret_cast<SplitUnit*>(params.partial_states + rows);
}

PieceLauncher portable_launcher(const LatentCache& cache) {
  switch (cache.format) {
    case LatentFormat::plain:
      return cache.dtype == Half::kDType ? sm80::launch_pieces<sm80::Plain<Half>>
                                         : sm80::launch_pieces<sm80::Plain<BFloat16>>;
    case LatentFormat::e4m3:
      return sm80::launch_pieces<sm80::PlainCodes>;
    case LatentFormat::bytes_584:
      return sm80::launch_pieces<sm80::Packed584>;
    default:
      return sm80::launch_pieces<sm80::Packed656>;
  }
}

}  // namespace

void launch(const LatentProblem& problem, const Target& target, LauncherChoice hopper,
            const audit::Log& log, const Context& context) {
  Params params{};
  params.problem = problem;
  params.log = log;
  const LatentCache& cache = problem.sources[0].cache;
  const bool may_be_wide =
      hopper != nullptr && cache.format == LatentFormat::plain && !problem.batch_invariant;
  plan_tiles(params, may_be_wide ? kWideRows : kMostNarrowRows);
  const PieceLauncher special = hopper != nullptr ? hopper(cache, params.tile_rows) : nullptr;
  const trace::RouteScope scope(special != nullptr ? "latent/sm90" : "latent/sm80");

  const RowsShape shape{1, problem.tokens(), problem.heads, kLatentChannels};
  params.problem.q = mappable(problem.q, shape, context);
  if (problem.has_rope()) {
    params.problem.q_rope =
        mappable(problem.q_rope, {1, shape.tokens, shape.heads, kRopeChannels}, context);
  }
  const bool writes_in_place = is_aligned(problem.out, shape);
  if (!writes_in_place) params.problem.out = scratch_rows(context, problem.out.dtype, shape);

  // Without lengths or offsets, all tokens may as well be one request's.
  if (!problem.sources[0].batch.cu_seqlens_q.present() &&
      !any_source(problem, [](const LatentKeys& keys) { return keys.has_table(); })) {
    params.problem.sources[0].batch.requests = 1;
    params.problem.sources[0].batch.request_tokens = shape.tokens;
  }
  plan_shares(params, target);
  const bool may_split = !problem.batch_invariant && params.most_shares > 1;
  if (may_split) allocate_partials(params, context);
  (special != nullptr ? special : portable_launcher(cache))(params, context.stream);
  if (may_split) launch_merge(params, target.num_sms, context.stream);
  if (!writes_in_place) copy_rows(params.problem.out, problem.out, shape, context);
}

}  // namespace foveal::gpu::latent
