#include "kernels/forward/sm90/dense/launch.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/counter.h"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/common/partials.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sm90/clipping_map.h"
#include "kernels/common/sm90/key_map.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/plan.h"
#include "kernels/masks/block_digest.h"
#include "kernels/masks/summarize.h"
#include "kernels/plan/density.h"
#include "tile/key_bits.h"

namespace foveal::gpu::dense {
namespace {

template <std::size_t... Indices>
constexpr auto make_launchers(std::index_sequence<Indices...> /*indices*/) {
  return std::array{&launch_instance<Indices>...};
}

constexpr auto kLaunchers = make_launchers(std::make_index_sequence<kConfigs.size()>{});

arch::TensorMap query_map(const Rows& q, const RowsShape& shape, const Plan& plan) {
  const int bytes = size_of(q.dtype);
  return arch::make_tensor_map(
      {.data = q.data,
       .element_bytes = bytes,
       .extents = {shape.width, shape.heads, shape.tokens, shape.batch, 1},
       .stride_bytes = {q.strides.head * bytes, q.strides.token * bytes, q.strides.batch * bytes,
                        0},
       .box = {128 / bytes, plan.packed_heads, plan.warpgroup_tokens, 1, 1}});
}

// Afterwards the problem's q, k and v are mappable.
void map_inputs(Params& params, const Context& context) {
  AttentionProblem& problem = params.problem;
  const Config& config = kConfigs.at(params.plan.config_idx);
  problem.q = mappable(problem.q, problem.q_shape(), context);
  params.q_map = query_map(problem.q, problem.q_shape(), params.plan);

  const auto map_keys = [&](Rows& rows, RowsShape shape) {
    const Pages& pages = params.pages;
    if (pages.present()) {
      shape.batch = pages.batch.pages;
      shape.tokens = pages.batch.page_size();
    }
    // A map cannot be empty. Without keys every load is out of bounds, so any address serves.
    if (shape.rows() == 0) {
      return key_map({problem.q.data, rows.dtype, {}}, {1, 1, 1, shape.width}, config.tile_keys);
    }
    rows = mappable(rows, shape, context);
    return key_map(rows, shape, pages.present() ? pages.box_keys : config.tile_keys);
  };
  params.k_map = map_keys(problem.k, problem.k_shape());
  params.v_map = map_keys(problem.v, problem.v_shape());
}

// A row for each request, written only where a page is out of range; see page_loader.cuh.
tile::KeyBits room_for_page_masks(const PagedBatch& batch, const Context& context) {
  const std::int64_t row_words =
      std::int64_t{tile::spans_for(batch.most_keys())} * tile::kSpanWords;
  return {.words = scratch<std::uint32_t>(context, batch.requests * row_words),
          .strides = {.batch = row_words}};
}

void launch_bands(Params& params, const Context& context) {
  const Plan whole = params.plan;
  const int query_tiles = params.query_tiles.value();
  const int units = whole.most_items / query_tiles;
  const BlockDigest digest(params.problem, whole.block_tokens, whole.packed_heads,
                           kConfigs.at(whole.config_idx).tile_keys, ceil_div(whole.blocks, units),
                           context);
  if (whole.dynamic) params.tickets_drawn = digest.counter();
  digest.for_each_band(
      query_tiles, context.stream, [&](TokenRange band, const tile::MaskSummary& summary) {
        params.plan.most_items = units * band.count;
        params.plan.blocks = std::min(whole.blocks, units * band.count);
        params.query_tiles = Divisor(band.count);
        params.tail_units = Divisor(count_tail_units(params.plan, units, band.count));
        params.first_query_tile = band.first;
        params.mask_summary = summary;
        kLaunchers.at(whole.config_idx)(params, context.stream);
      });
}

// Its outputs are mappable. `exact_maximum` is for a caller who wants a state.
void launch_items(const AttentionProblem& problem, const Plan& plan, const Pages& pages,
                  bool exact_maximum, const Call& call) {
  const Context& context = call.context;
  Params params = params_for(problem, plan, plan.packed_heads, pages, call);
  // With these two, the loop over plain tiles rounds otherwise than the exact path.
  params.exact_maximum =
      exact_maximum ||
      (problem.batch_invariant && (problem.options.alibi.present() || params.scale.outer <= 0));
  params.lazy_references = problem.batch_invariant && !exact_maximum;

  const RowsShape out_shape = problem.out_shape();
  const SoftmaxOutputs& outputs = problem.outputs;
  const Config& config = kConfigs.at(plan.config_idx);
  params.staged_output = config.staging_columns > 0 && outputs.out.dtype != DType::float32;
  if (params.staged_output)
    params.out_map = clipping_map(outputs.out, out_shape, plan.warpgroup_tokens, plan.packed_heads);

  map_inputs(params, context);
  if (problem.kv_tokens == 0) params.problem.mask = {};
  if (params.problem.mask.data != nullptr) {
    params.mask_summary = summarize_mask(problem, plan.block_tokens, plan.packed_heads, context);
  }
  if (pages.unions.present()) {
    params.tickets_drawn = &pages.unions.counts->tickets_drawn;
  } else if (pages.present()) {
    params.mask_summary.visible = room_for_page_masks(pages.batch, context);
  }
  const bool patterned = problem.blocks.present() && problem.kv_tokens > 0;
  const bool needs_counter = plan.dynamic && !patterned;
  if (problem.batch == 0)
    params.problem.q_scale = params.problem.k_scale = params.problem.v_scale = {};
  if (config.fp8) {
    if (needs_counter) params.tickets_drawn = scratch<std::uint32_t>(context, 1);
    params.values = transpose_values(params.problem, config.value_dim,
                                     config.tile_keys / kGroupKeys, context, params.tickets_drawn);
  } else if (needs_counter) {
    params.tickets_drawn = zeroed_counter(context);
  }
  if (patterned) {
    launch_bands(params, context);
  } else {
    kLaunchers.at(plan.config_idx)(params, context.stream);
  }
}

void launch(const AttentionProblem& problem, const Plan& plan, const Pages& pages,
            const Call& call) {
  trace::RouteScope::note_plan({{"packed_heads", plan.packed_heads},
                                {"splits", plan.splits},
                                {"dynamic", plan.dynamic ? 1 : 0}});
  const auto launch_into = [&](const AttentionProblem& target) {
    launch_items(target, plan, pages, !problem.outputs.normalized(), call);
  };
  // The merge kernel also writes the outputs that the attention kernel's wide stores cannot.
  if (plan.splits == 1 && is_mappable(problem.outputs.out, problem.out_shape()))
    return launch_into(problem);
  launch_and_merge(problem, plan.splits, SplitOrder::kWithinEntries, call, launch_into);
}

void launch_dense(const AttentionProblem& problem, const Call& call) {
  const Plan plan = make_plan(problem, call.target.num_sms);
  const RowsShape shape = problem.out_shape();
  if (!problem.batch_invariant || is_mappable(problem.outputs.out, shape))
    return launch(problem, plan, {}, call);
  // A merge would round differently.
  AttentionProblem aligned = problem;
  aligned.outputs.out = scratch_rows(call.context, problem.outputs.out.dtype, shape);
  launch(aligned, plan, {}, call);
  copy_rows(aligned.outputs.out, problem.outputs.out, shape, call.context);
}

bool fits(const AttentionProblem& problem, const Target& /*target*/) {
  // Only the plain loaders anchor their tiles.
  if (problem.batch_invariant && (problem.mask.data != nullptr || is_fp8(problem.q.dtype)))
    return false;
  return std::cmp_less(choose_config(problem), kConfigs.size());
}

using enum Needs;

}  // namespace

const Route<AttentionProblem> kRoute{"forward/sm90/dense",
                                     causal | window | q_offset | softcap | sinks | lengths | lse |
                                         state | varlen | mask | bias | blocks | inner | fp8 |
                                         alibi | batch_invariant,
                                     fits, launch_dense};

double estimated_time(const AttentionProblem& problem, const Target& target) {
  return fits(problem, target) ? make_plan(problem, target.num_sms).time : kInfinity;
}

plan::MaskedTiles masked_tiles(const AttentionProblem& problem, const Target& target) {
  const Plan plan = make_plan(problem, target.num_sms);
  return {plan.block_tokens, kConfigs.at(plan.config_idx).tile_keys};
}

void launch_long_ones(const AttentionProblem& problem, int short_rows, const Call& call) {
  launch(problem, plan_mixed_batch(problem, short_rows, false, call.target.num_sms),
         {.short_rows = short_rows}, call);
}

bool reads_cache(const AttentionProblem& problem, const PagedBatch& batch) {
  return batch.page_size() >= Pages::kLeastBoxKeys &&
         reads_pages(kConfigs.at(choose_config(problem)));
}

void launch_paged(const AttentionProblem& problem, const PagedBatch& batch, int short_rows,
                  bool may_split, const Call& call) {
  const int num_sms = call.target.num_sms;
  const Plan plan = batch.cu_seqlens_q.present()
                        ? plan_mixed_batch(problem, short_rows, may_split, num_sms)
                        : make_plan(problem, num_sms);
  const int common = std::gcd(batch.page_size(), kConfigs.at(plan.config_idx).tile_keys);
  const int box_keys = common & -common;
  launch(problem, plan, {.box_keys = box_keys, .short_rows = short_rows, .batch = batch}, call);
}

void launch_unions(const AttentionProblem& problem, const PagedBatch& batch, const Unions& unions,
                   const Call& call) {
  const int group = problem.heads / problem.kv_heads;
  launch(problem,
         {.config_idx = kUnionsConfigIdx,
          .packed_heads = group,
          .warpgroup_tokens = kWarpgroupRows / group,
          .block_tokens = kUnionsConfig.warpgroups * (kWarpgroupRows / group),
          .blocks = call.target.num_sms},
         {.box_keys = kListBlockKeys, .batch = batch, .unions = unions}, call);
}

}  // namespace foveal::gpu::dense
