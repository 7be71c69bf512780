#include "kernels/forward/sm80/launch.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/partials.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/forward/sm80/dequantize.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/plan.h"
#include "kernels/masks/block_digest.h"
#include "kernels/masks/piece_lists.h"
#include "kernels/masks/summarize.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::forward::sm80 {
namespace {

using Launcher = void (*)(const Params&, void*);
using Launchers = std::array<Launcher, kWidths.size()>;

constexpr Launchers kLaunchers{&launch_instance<0, false>, &launch_instance<1, false>,
                               &launch_instance<2, false>, &launch_instance<3, false>};
constexpr Launchers kFp8Launchers{&launch_instance<0, true>, &launch_instance<1, true>, nullptr,
                                  &launch_instance<3, true>};
constexpr Launchers kDequantizedLaunchers{&launch_dequantized<0>, &launch_dequantized<1>, nullptr,
                                          &launch_dequantized<3>};

const Launchers& launchers_for(const AttentionProblem& problem) {
  if (is_fp8(problem.k.dtype)) return kFp8Launchers;
  return is_fp8(problem.q.dtype) ? kDequantizedLaunchers : kLaunchers;
}

void launch_items(const Params& params, const Context& context) {
  launchers_for(params.problem).at(widths_index(params.problem))(params, context.stream);
}

void launch_tiles(Params& params, const Call& call) {
  const AttentionProblem& problem = params.problem;
  if (params.walk != Walk::kMask || !problem.blocks.present())
    return launch_items(params, call.context);
  Plan& plan = params.plan;
  const BlockDigest digest(problem, plan.item_tokens.value(), plan.packed_heads.value(), kTileKeys,
                           ceil_div(2 * call.target.num_sms, plan.units), call.context);
  digest.for_each_band(plan.unit_items.value(), call.context.stream,
                       [&](TokenRange band, const tile::MaskSummary& summary) {
                         plan.first_item = band.first;
                         plan.unit_items = Divisor(band.count);
                         params.mask = summary;
                         launch_items(params, call.context);
                       });
}

// A piece's addresses are quickest to find in 32 bits.
void find_key_strides(Params& params) {
  constexpr std::int64_t kLargest = std::numeric_limits<std::int32_t>::max() / kPieceKeys;
  const auto stride_of = [&](const Rows& rows) {
    const std::int64_t bytes = rows.strides.token * size_of(rows.dtype);
    if (params.pages.tiny || bytes < 0 || bytes > kLargest) params.scatters_all = true;
    return static_cast<std::uint32_t>(bytes);
  };
  params.key_stride_bytes = {stride_of(params.problem.k), stride_of(params.problem.v)};
}

// `params` has the problem, with aligned inputs, and what its walk needs but for a mask's summary.
void run(Params params, Splitting splitting, const Call& call) {
  const Context& context = call.context;
  const AttentionProblem problem = params.problem;
  // The kernel adds one head's coarse term to all of an item's rows.
  const Packing packing = params.coarse.output != nullptr ? Packing::kNever : Packing::kIfCheaper;
  const bool invariant = problem.batch_invariant;
  if (invariant) splitting = Splitting::kNever;
  params.plan = make_plan(problem, params.walk, splitting, packing, call.target);
  params.group_heads = Divisor(problem.heads / problem.kv_heads);
  if (params.walk != Walk::kPages && !invariant && dequantizes_first(problem))
    params.problem = with_dequantized_keys(problem, params.walk == Walk::kLists, context);
  find_key_strides(params);
  params.scale = tile::LogitScale::of(problem.options);
  if (params.walk == Walk::kMask && !problem.blocks.present()) {
    params.mask = summarize_mask(problem, params.plan.item_tokens.value(),
                                 params.plan.packed_heads.value(), context);
  }
  const bool has_alibi = problem.options.alibi.present();
  params.adjusts_all = has_alibi || params.scale.capped() || params.scale.outer <= 0 ||
                       params.mask.bias.data != nullptr || params.pages.scales_vary;
  // A merge takes any reference for the maximum, unless its own result is a state. Under ALiBi
  // the maximum rises with each tile up to the diagonal.
  params.always_exact =
      !problem.outputs.normalized() || has_alibi || params.pages.scales_vary || invariant;

  const int splits = params.plan.splits.value();
  trace::RouteScope::note_plan(
      {{"packed_heads", params.plan.packed_heads.value()}, {"splits", splits}});
  const RowsShape shape = problem.out_shape();
  if (splits > 1) {
    // A copy, since `params` changes.
    launch_and_merge(AttentionProblem{params.problem}, splits, SplitOrder::kAcrossEntries, call,
                     [&](const AttentionProblem& partial) {
                       params.problem = partial;
                       launch_tiles(params, call);
                     });
  } else if (Rows& out = params.problem.outputs.out; is_aligned(out, shape)) {
    launch_tiles(params, call);
  } else {
    out = scratch_rows(context, out.dtype, shape);
    launch_tiles(params, call);
    copy_rows(out, problem.outputs.out, shape, context);
  }
}

// No warp has time to spare for a block pattern.
void audit_pattern(const AttentionProblem& problem, const Call& call) {
  audit::launch(problem, {call.log, audit::Start::early, call.target.num_sms, call.context.stream});
}

void launch_dense(const AttentionProblem& problem, const Call& call) {
  const bool patterned = problem.blocks.present();
  const bool masked = problem.mask.data != nullptr || patterned;
  run({.problem = with_mappable_inputs(problem, call.context),
       .walk = masked && problem.kv_tokens > 0 ? Walk::kMask : Walk::kRange,
       .audited = patterned ? audit::Sequences{} : audit::sequences_of(problem, call.log)},
      Splitting::kIfFewItems, call);
  if (patterned) audit_pattern(problem, call);
}

void launch_gathered(const AttentionProblem& problem, const Call& call) {
  run({.problem = with_mappable_inputs(problem, call.context),
       .walk = Walk::kLists,
       .lists = piece_lists::list_pieces(problem, {}, call.context)},
      Splitting::kIfFewItems, call);
  audit_pattern(problem, call);
}

void launch_fine_stage(const FineStage& fine, const Call& call) {
  run({.problem = fine.problem,
       .walk = Walk::kLists,
       .lists = piece_lists::list_pieces(fine.problem, fine.raster, call.context),
       .raster = fine.raster,
       .coarse = fine.coarse},
      Splitting::kNever, call);
}

bool gather_fits(const AttentionProblem& problem, const Target& /*target*/) {
  return problem.blocks.present() && gathers_faster(problem, masked_tiles(problem), 1);
}

bool fine_stage_fits(const FineStage& fine, const Target& /*target*/) {
  return piece_lists::can_list(fine.problem);
}

using enum Needs;

}  // namespace

const Route<AttentionProblem> kDense{"forward/sm80/dense",
                                     causal | window | q_offset | softcap | sinks | lengths | lse |
                                         state | varlen | mask | bias | blocks | inner | fp8 |
                                         alibi | dropout | batch_invariant,
                                     nullptr, launch_dense};

const Route<AttentionProblem> kGather{"forward/sm80/gather",
                                      causal | window | q_offset | softcap | sinks | lengths | lse |
                                          state | blocks | inner | fp8 | alibi | dropout,
                                      gather_fits, launch_gathered};

const Route<FineStage> kFineStage{"forward/sm80/gather", blocks | lse | coarse_term,
                                  fine_stage_fits, launch_fine_stage};

void launch_paged(const AttentionProblem& problem, const PagedBatch& batch, int short_rows,
                  bool may_split, const Call& call) {
  run({.problem = problem,
       .walk = Walk::kPages,
       .pages = {.batch = batch,
                 .short_rows = short_rows,
                 .scales_vary = problem.k_scale.vary() || problem.v_scale.vary(),
                 .tiny = batch.page_size() < kPieceKeys}},
      may_split ? Splitting::kIfFewItems : Splitting::kNever, call);
}

}  // namespace foveal::gpu::forward::sm80
