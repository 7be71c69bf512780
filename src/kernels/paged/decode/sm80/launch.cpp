#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/block_count.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/paged/decode/sm80/kernels.h"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/launch.h"
#include "kernels/plan/work.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::decode::sm80 {
namespace {

// Splits of unequal requests fill the GPU at most this many times. More would shorten the tail, and
// add partial results.
constexpr int kMostWaves = 4;

// One block on this share of the SMs keeps the memory busy, if it has only 16 rows.
constexpr double kSaturatingShare = 0.75;

int padded_head_dim(const PagedProblem& problem) {
  const int widest = std::max({problem.head_dim, problem.value_dim, 64});
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(widest)));
}

int most_stages(const PagedProblem& problem, int stage_keys) {
  std::int64_t keys = problem.batch.most_keys();
  keys = std::min(keys, most_keys_seen(problem.options, stage_keys));
  if (problem.lists.present())
    keys = std::min(keys, std::int64_t{problem.lists.length} * kListBlockKeys);
  return static_cast<int>(ceil_div<std::int64_t>(keys, stage_keys));
}

// In a tile of several warps' rows, a warp idles through the blocks that only the others list. That
// pays where memory is the limit, which it is not with FP8 to dequantize, or with too little to do.
int choose_tile_rows(const PagedProblem& problem, int num_sms) {
  constexpr int kWarpRows = kMostTileRows / kWarps;
  const std::int64_t rows = std::int64_t{problem.batch.tokens} * problem.heads;
  const bool few = rows <= std::int64_t{num_sms} * kWarpRows;
  return problem.lists.present() && (few || is_fp8(problem.k.rows.dtype)) ? kWarpRows
                                                                          : kMostTileRows;
}

Plan shape_tiles(const PagedProblem& problem, int short_rows, const Target& target) {
  const PagedBatch& batch = problem.batch;
  Plan plan{.short_rows = short_rows, .group = problem.heads / problem.kv_heads};
  plan.group_sets = Divisor(ceil_div(plan.group, kMostTileRows));
  plan.head_sets = Divisor(problem.kv_heads * plan.group_sets.value());
  plan.tile_heads = Divisor(ceil_div(plan.group, plan.group_sets.value()));
  const int request_rows = batch.cu_seqlens_q.present() ? batch.tokens : batch.request_tokens;
  const int tile_rows = choose_tile_rows(problem, target.num_sms);
  plan.tile_tokens =
      std::min({std::max(tile_rows / plan.tile_heads.value(), 1), request_rows, short_rows,
                problem.lists.present() ? kMostListTokens : kMostTileRows});
  // Alone in its tile, and without splits, a token is summed in an order that only it decides.
  if (problem.batch_invariant) plan.tile_tokens = 1;
  plan.stage_keys = stage_keys(padded_head_dim(problem) * size_of(problem.k.rows.dtype));
  plan.most_stages = most_stages(problem, plan.stage_keys);
  const int resident = target.resident_blocks(kMostSharedBytes, kBlocksPerSm);
  plan.wave_items = std::max(target.num_sms * resident / plan.head_sets.value(), 1);
  return plan;
}

int most_tiles(const PagedBatch& batch, const Plan& plan) {
  const std::int64_t requests = batch.requests;
  if (!batch.cu_seqlens_q.present())
    return batch.requests * ceil_div(batch.request_tokens, plan.tile_tokens);
  const std::int64_t rounded_up = batch.tokens + requests * (plan.tile_tokens - 1);
  return static_cast<int>(std::min({std::int64_t{batch.tokens}, rounded_up / plan.tile_tokens,
                                    requests * ceil_div(plan.short_rows, plan.tile_tokens)}));
}

// Lists bound every tile's work, and a lone request's tiles have about the same.
bool is_regular(const PagedProblem& problem, const Plan& plan) {
  return !problem.batch.cu_seqlens_q.present() && !problem.batch.prefix_lens.present() &&
         (problem.lists.present() || !problem.batch.seq_lens.present() ||
          problem.batch.requests == 1 || plan.most_stages < 2);
}

void split_evenly(Plan& plan, const PagedProblem& problem, int num_sms) {
  const PagedBatch& batch = problem.batch;
  const bool listed = problem.lists.present();
  const int tiles = most_tiles(batch, plan);
  // A second block on each SM pays only if its split is long.
  constexpr int kLongStages = 8;
  const plan::Splitting splitting{tiles, plan.most_stages};
  const bool saturates = plan.tile_rows() <= kMostTileRows / kWarps &&
                         tiles >= kSaturatingShare * num_sms / plan.head_sets.value();
  const int splits = saturates || problem.batch_invariant
                         ? 1
                         : std::max(splitting.to_fill(num_sms / plan.head_sets.value()),
                                    splitting.to_fill(plan.wave_items, listed ? 1 : kLongStages));
  plan.request_tiles = Divisor(tiles / batch.requests);
  plan.splits = Divisor(splits);
  plan.split_share = Item::share_of(splits);
  plan.items = tiles * splits;
  plan.split_tiles = splits > 1 ? tiles : 0;
  plan.partials = plan.split_tiles * splits;
}

void bound_splits(Plan& plan, const PagedProblem& problem) {
  const int tiles = most_tiles(problem.batch, plan);
  const std::int64_t stages = std::int64_t{tiles} * plan.most_stages;
  const std::int64_t wave = plan.wave_items;
  if (plan.most_stages > 1 && !problem.batch_invariant) {
    plan.partials = static_cast<int>(
        std::min(stages, std::clamp(stages / kSplitStages, wave, kMostWaves * wave)));
  }
  plan.split_tiles = std::min(tiles, plan.partials / 2);
  plan.items = tiles + std::max(plan.partials - 1, 0);
}

// Serves the requests that have at most `short_rows` rows, and the rows of padding.
void launch_up_to(int short_rows, const PagedProblem& problem, const Call& call) {
  const Context& context = call.context;
  const int num_sms = call.target.num_sms;
  const bool paged = problem.batch.table.present();
  Params params{.problem = problem,
                .plan = shape_tiles(problem, short_rows, call.target),
                .scale = tile::LogitScale::of(problem.options),
                .list_length = Divisor(std::max(problem.lists.length, 1)),
                .window_left = narrow_window_left(problem.options),
                .window_right = static_cast<int>(
                    std::min<std::int64_t>(problem.options.window_right, kMaxTokens - 1)),
                .scales_vary = problem.k.scale.vary() || problem.v.scale.vary(),
                .log = call.log,
                .length_fault = paged ? audit::Fault::seq_lens : audit::Fault::kv_lens};
  Plan& plan = params.plan;
  const bool regular = is_regular(problem, plan);
  if (regular) {
    split_evenly(plan, problem, num_sms);
  } else {
    bound_splits(plan, problem);
  }
  block_count(std::int64_t{plan.items} * plan.head_sets.value());
  trace::RouteScope::note_plan(
      {{"tile_tokens", plan.tile_tokens}, {"most_partials", plan.partials}});
  if (plan.split_tiles > 0) {
    const std::int64_t rows =
        std::int64_t{plan.partials} * plan.head_sets.value() * plan.tile_rows();
    params.partial_rows = scratch<float>(context, rows * problem.value_dim);
    params.partial_statistics = scratch<Statistics>(context, rows);
  }
  if (!regular) {
    params.items = scratch<Item>(context, std::max(plan.items + plan.split_tiles, 1));
    params.split_tiles = params.items + plan.items;
    launch_split_kv(params, num_sms, context.stream);
  }
  if (plan.items == 0) return;

  const int head_dim = padded_head_dim(problem);
  if (head_dim == 64) {
    launch_attention<64>(params, context.stream);
  } else if (head_dim == 128) {
    launch_attention<128>(params, context.stream);
  } else {
    launch_attention<256>(params, context.stream);
  }
  if (plan.split_tiles > 0) launch_merge(params, num_sms, context.stream);
}

// See Params::problem.
PagedProblem as_paged(const AttentionProblem& dense) {
  PagedProblem problem{.device = dense.device,
                       .batch = {.requests = dense.batch,
                                 .tokens = dense.batch * dense.q_tokens,
                                 .request_tokens = dense.q_tokens,
                                 .seq_lens = dense.kv_lens,
                                 .table_columns = 1,
                                 .pages = dense.batch,
                                 .page_slots = Divisor(dense.kv_tokens)},
                       .heads = dense.heads,
                       .kv_heads = dense.kv_heads,
                       .head_dim = dense.head_dim,
                       .value_dim = dense.value_dim,
                       .q = dense.q,
                       .k = {dense.k},
                       .v = {dense.v},
                       .outputs = dense.outputs,
                       .options = dense.options};
  for (Strides* const strides :
       {&problem.q.strides, &problem.outputs.out.strides, &problem.outputs.lse.strides}) {
    strides->batch -= strides->token * dense.q_tokens;
  }
  return problem;
}

bool fits_dense(const AttentionProblem& problem, const Target& /*target*/) {
  const std::int64_t tokens = std::int64_t{problem.batch} * problem.q_tokens;
  const std::int64_t rows = std::int64_t{problem.q_tokens} * (problem.heads / problem.kv_heads);
  // With fewer keys, several heads to a block do better.
  constexpr int kLeastKeys = 128;
  return rows <= kMostTileRows && tokens < kMaxTokens && problem.kv_tokens >= kLeastKeys &&
         problem.kv_tokens >= 8 * rows && !problem.q_lens.present() &&
         problem.head_dim == problem.value_dim &&
         is_aligned(problem.outputs.out, problem.out_shape());
}

void launch_dense(const AttentionProblem& problem, const Call& call) {
  launch_up_to(problem.q_tokens, as_paged(with_mappable_inputs(problem, call.context)), call);
}

void launch_packed(PagedProblem problem, const Call& call, int short_rows) {
  problem.q.strides.batch = problem.outputs.out.strides.batch = problem.outputs.lse.strides.batch =
      0;
  launch_up_to(short_rows, problem, call);
}

void launch(const PagedProblem& problem, const Call& call) {
  launch_packed(problem, call, problem.batch.tokens);
}

void launch_short(const PagedProblem& problem, const Call& call) {
  if (problem.batch.cu_seqlens_q.present()) launch_packed(problem, call, kShortRows);
}

using enum Needs;
constexpr Needs kCovers = causal | softcap | sinks | lse | keep_padding | window | varlen |
                          prefix_lens | lists | fp8 | alibi | later_keys | value_dim |
                          batch_invariant;

}  // namespace

const Route<PagedProblem> kRoute{"paged/decode/sm80", kCovers, nullptr, launch};
const Route<PagedProblem> kShortRequests{"paged/decode/sm80", kCovers, nullptr, launch_short};
const Route<AttentionProblem> kDenseCache{"paged/decode/sm80",
                                          causal | window | softcap | sinks | lengths | lse | alibi,
                                          fits_dense, launch_dense};

}  // namespace foveal::gpu::paged::decode::sm80
