#include "kernels/forward/sm90/block_sparse/launch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/fine_stage.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/merge_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sm90/key_map.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/masks/seen_keys.h"
#include "kernels/plan/density.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::block_sparse {
namespace {

constexpr int kLargestHead = 128;
constexpr std::array kLaunchers{
    std::array{&launch_instance<64, false>, &launch_instance<128, false>},
    std::array{&launch_instance<64, true>, &launch_instance<128, true>}};

// Times per score, against the dense kernel without a mask; from bsr-16x16 and bsr-4x4.
constexpr double kGatheredCost = 1.6;
constexpr double kSharedGatheredCost = 1.15;

bool has_room(const AttentionProblem& problem, int packed_heads) {
  return std::max(problem.head_dim, problem.value_dim) <= kLargestHead &&
         problem.blocks.block_keys <= kMaxBlockKeys && problem.kv_tokens > 0 &&
         problem.kv_tokens < kMaxKeys && has_layout(problem, packed_heads);
}

// Whether two parts of an item can choose a column whose middle lies between their windows. The
// plan clips a column only at its ends, and the keys in the gap may hold NaN.
bool windows_leave_gaps(const Layout& layout) {
  const AttentionProblem& problem = layout.problem;
  if (is_fp8(problem.q.dtype)) return false;
  const RowGroup& group = layout.groups.front();
  const int rows_between = (kItemTiles * group.tile_parts - 2) / group.row_parts;
  return std::int64_t{rows_between} * problem.blocks.block_rows >=
         most_keys_seen(problem.options, 1);
}

KeyMaps key_maps(const Rows& rows, const RowsShape& shape) {
  return {.step = key_map(rows, shape, kStepKeys), .piece = key_map(rows, shape, kPieceKeys)};
}

// The inputs are mappable.
void run(const Layout& layout, const CoarseTerm& coarse, const Call& call) {
  const Context& context = call.context;
  const AttentionProblem& problem = layout.problem;
  const int items = layout.head_items.value() * problem.batch * problem.kv_heads;
  const auto scale = tile::LogitScale::of(problem.options);
  Params params{.k_maps = key_maps(problem.k, problem.k_shape()),
                .v_maps = key_maps(problem.v, problem.v_shape()),
                .layout = layout,
                .coarse = coarse,
                .scale = scale,
                .items = items,
                .blocks = std::min(items, call.target.num_sms),
                .always_exact = !problem.outputs.normalized() || scale.capped() || scale.outer <= 0,
                .audited = audit::sequences_of(problem, call.log),
                .pattern_log = call.log};
  trace::RouteScope::note_plan({{"packed_heads", layout.packed_heads.value()},
                                {"tile_parts", layout.groups.front().tile_parts}});

  const Rows& out = problem.outputs.out;
  const bool aligned = is_aligned(out, problem.out_shape());
  Rows& target = params.layout.problem.outputs.out;
  if (!aligned) target = scratch_rows(context, out.dtype, problem.out_shape());

  const bool narrow = std::max(problem.head_dim, problem.value_dim) <= kLargestHead / 2;
  const bool fp8 = is_fp8(problem.q.dtype);
  if (fp8) {
    const SeenKeys seen = has_window(problem) ? find_seen_keys(problem, context) : SeenKeys{};
    params.values =
        transpose_values(problem, kLargestHead / (narrow ? 2 : 1), 1, context, nullptr, seen);
  }
  params.plan = plan_steps(layout, context);
  kLaunchers.at(fp8 ? 1 : 0).at(narrow ? 0 : 1)(params, context.stream);
  if (!aligned) copy_rows(target, out, problem.out_shape(), context);
}

// Whether it should be faster than the dense kernel.
bool fits(const AttentionProblem& problem, const Target& target) {
  const BlockPattern& blocks = problem.blocks;
  if (!blocks.present()) return false;
  const int packed_heads = choose_packed_heads(problem);
  if (!has_room(problem, packed_heads)) return false;
  const plan::MaskedTiles dense = dense::masked_tiles(problem, target);
  if (is_fp8(problem.q.dtype) && blocks.block_keys % kGroupKeys != 0) return false;
  const bool fills_dense_tiles =
      blocks.block_rows % dense.tokens == 0 && blocks.block_keys % dense.keys == 0;
  if (fills_dense_tiles && !blocks.key_sizes.present()) return false;

  const Layout layout = make_layout(problem, packed_heads, {}, target.num_sms);
  if (windows_leave_gaps(layout)) return false;
  if (fills_dense_tiles) return true;
  const RowGroup& group = layout.groups.front();
  const double walked = tile_density(layout, group);
  const double row_waste = static_cast<double>(group.row_parts.value()) * kTileRows /
                           group.tile_parts * problem.kv_heads / problem.heads / group.row_tokens;
  const double key_waste =
      static_cast<double>(round_up(blocks.block_keys, kPieceKeys)) / blocks.block_keys;
  const double gathered =
      walked * row_waste * key_waste * std::lerp(kGatheredCost, kSharedGatheredCost, walked);

  const double dense_waste =
      static_cast<double>(round_up(problem.q_tokens, dense.tokens)) / problem.q_tokens;
  return gathered <= dense_waste * dense.cost(problem);
}

void launch(const AttentionProblem& problem, const Call& call) {
  run(make_layout(with_mappable_inputs(problem, call.context), choose_packed_heads(problem), {},
                  call.target.num_sms),
      {}, call);
}

bool fine_stage_fits(const FineStage& fine, const Target& /*target*/) {
  return has_room(fine.problem, 1);
}

void launch_fine_stage(const FineStage& fine, const Call& call) {
  run(make_layout(fine.problem, 1, fine.raster, call.target.num_sms), fine.coarse, call);
}

using enum Needs;

}  // namespace

const Route<AttentionProblem> kRoute{
    "forward/sm90/block_sparse",
    causal | window | q_offset | softcap | sinks | lengths | lse | state | blocks | fp8, fits,
    launch};

const Route<FineStage> kFineStage{"forward/sm90/block_sparse", blocks | lse | coarse_term,
                                  fine_stage_fits, launch_fine_stage};

}  // namespace foveal::gpu::block_sparse
