#include "kernels/forward/sm80/launch.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/half.h"
#include "core/merge_problem.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/merge.h"
#include "kernels/common/scratch.h"
#include "kernels/forward/sm80/dequantize.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/plan.h"
#include "kernels/masks/block_digest.h"
#include "kernels/masks/piece_lists.h"
#include "kernels/masks/summarize.h"
#include "kernels/video/fine_stage.h"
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

// A launch for each band of items that the digest has room for; usually there is one.
void launch_bands(Params params, int num_sms, const Context& context) {
  const Plan whole = params.plan;
  const int items = whole.unit_items.value();
  const BlockDigest digest(params.problem, whole.item_tokens.value(), whole.packed_heads.value(),
                           ceil_div(2 * num_sms, whole.units), context);
  for (int first = 0; first < items; first += digest.band_tiles()) {
    const int count = std::min(digest.band_tiles(), items - first);
    params.plan = band_of(whole, first, count);
    params.mask = digest.summarize({first, count}, context.stream);
    launch_items(params, context);
  }
}

// The kernel sees each split as further batch entries.
void merge_splits(const AttentionProblem& problem, const SoftmaxOutputs& partials, int splits,
                  const Context& context) {
  const RowsShape shape = problem.out_shape();
  const StateStack stack{.acc = partials.out,
                         .row_max = partials.row_max,
                         .row_sum = partials.row_sum,
                         .count = splits,
                         .acc_stride = shape.rows() * shape.width,
                         .row_max_stride = shape.rows(),
                         .row_sum_stride = shape.rows()};
  launch_merge({.device = problem.device,
                .shape = shape,
                .stacks = {&stack, 1},
                .sinks = problem.options.sinks,
                .outputs = problem.outputs},
               context);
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

// Q holds the scale unless `adjusts_all`. Its rounding would show in an LSE, and the scores must
// stay finite when the scale is divided out again.
void choose_folding(Params& params) {
  constexpr float kLeastScale = 0x1p-40F;
  if (params.problem.outputs.lse.data != nullptr || params.scale.outer < kLeastScale)
    params.adjusts_all = true;
  if (!params.adjusts_all) params.folded_row_scale = 1 / params.scale.outer_log2;
}

// `params` has the problem, with aligned inputs, and what its walk needs but for a mask's summary.
void run(Params params, Splitting splitting, int num_sms, const Context& context) {
  const AttentionProblem problem = params.problem;
  // The kernel adds one head's coarse term to all of an item's rows.
  const Packing packing = params.coarse.output != nullptr ? Packing::kNever : Packing::kIfCheaper;
  params.plan = make_plan(problem, params.walk, splitting, packing, num_sms);
  params.group_heads = Divisor(problem.heads / problem.kv_heads);
  const bool dequantized = params.walk != Walk::kPages && dequantizes_first(problem);
  if (dequantized)
    params.problem = with_dequantized_keys(problem, params.walk == Walk::kLists, context);
  find_key_strides(params);
  params.scale = tile::LogitScale::of(problem.options);
  if (params.walk == Walk::kMask && !problem.blocks.present()) {
    params.mask = summarize_mask(problem, params.plan.item_tokens.value(),
                                 params.plan.packed_heads.value(), context);
  }
  params.adjusts_all = params.scale.capped() || params.scale.outer <= 0 ||
                       params.mask.bias.data != nullptr || params.pages.scales_vary;
  // A merge takes any reference for the maximum, unless its own result is a state.
  params.always_exact = !problem.outputs.normalized() || params.pages.scales_vary;
  if (dequantized) choose_folding(params);

  const int splits = params.plan.splits.value();
  const RowsShape shape = problem.out_shape();
  SoftmaxOutputs& outputs = params.problem.outputs;
  if (splits > 1) {
    outputs =
        scratch_state(context, {splits * shape.batch, shape.tokens, shape.heads, shape.width});
    params.problem.options.sinks = {};
  } else if (!is_aligned(outputs.out, shape)) {
    outputs.out = scratch_rows(context, outputs.out.dtype, shape);
  }

  if (params.walk == Walk::kMask && problem.blocks.present()) {
    launch_bands(params, num_sms, context);
  } else {
    launch_items(params, context);
  }

  if (splits > 1) {
    merge_splits(problem, outputs, splits, context);
  } else if (outputs.out.data != problem.outputs.out.data) {
    copy_rows(outputs.out, problem.outputs.out, shape, context);
  }
}

bool varies(const Scales& scales) {
  return scales.data != nullptr && (scales.strides.batch != 0 || scales.strides.token != 0);
}

}  // namespace

void launch(const AttentionProblem& problem, const audit::Sequences& audited, int num_sms,
            const Context& context) {
  if (problem.blocks.present()) {
    const Plan masked =
        make_plan(problem, Walk::kMask, Splitting::kNever, Packing::kIfCheaper, num_sms);
    if (gathers_faster(problem, {.tokens = masked.item_tokens.value(), .keys = kTileKeys}))
      return launch_gathered(problem, num_sms, context);
  }
  const bool masked = problem.mask.data != nullptr || problem.blocks.present();
  run({.problem = with_mappable_inputs(problem, context),
       .walk = masked && problem.kv_tokens > 0 ? Walk::kMask : Walk::kRange,
       .audited = audited},
      Splitting::kIfFewItems, num_sms, context);
}

void launch_gathered(const AttentionProblem& problem, int num_sms, const Context& context) {
  run({.problem = with_mappable_inputs(problem, context),
       .walk = Walk::kLists,
       .lists = piece_lists::list_pieces(problem, {}, context)},
      Splitting::kIfFewItems, num_sms, context);
}

void launch_video(const VideoProblem& problem, int num_sms, const Context& context) {
  const FineStage fine =
      video::prepare_fine_stage(problem, piece_lists::can_list(problem.attention), context);
  run({.problem = fine.problem,
       .walk = Walk::kLists,
       .lists = piece_lists::list_pieces(fine.problem, fine.raster, context),
       .raster = fine.raster,
       .coarse = fine.coarse},
      Splitting::kNever, num_sms, context);
}

void launch_paged(const AttentionProblem& problem, const PagedBatch& batch, int short_rows,
                  Splitting splitting, int num_sms, const Context& context) {
  run({.problem = problem,
       .walk = Walk::kPages,
       .pages = {.batch = batch,
                 .short_rows = short_rows,
                 .scales_vary = varies(problem.k_scale) || varies(problem.v_scale),
                 .tiny = batch.page_size() < kPieceKeys}},
      splitting, num_sms, context);
}

}  // namespace foveal::gpu::forward::sm80
