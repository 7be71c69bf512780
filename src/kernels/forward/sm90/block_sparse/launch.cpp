#include "kernels/forward/sm90/block_sparse/launch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/merge_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sm90/key_map.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "kernels/masks/seen_keys.h"
#include "kernels/video/fine_stage.h"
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
constexpr double kMaskedCost = 1.25;

bool fits(const AttentionProblem& problem, int packed_heads) {
  return std::max(problem.head_dim, problem.value_dim) <= kLargestHead &&
         problem.blocks.inner == nullptr && problem.blocks.block_keys <= kMaxBlockKeys &&
         problem.kv_tokens > 0 && problem.kv_tokens < kMaxKeys && has_layout(problem, packed_heads);
}

// Whether two parts of an item can choose a column whose middle lies between their windows. The
// plan clips a column only at its ends, and the keys in the gap may hold NaN.
bool windows_leave_gaps(const Layout& layout) {
  const AttentionProblem& problem = layout.problem;
  if (is_fp8(problem.q.dtype)) return false;
  const RowGroup& group = layout.groups.front();
  const int rows_between = (kItemTiles * group.tile_parts - 2) / group.row_parts;
  return std::int64_t{rows_between} * problem.blocks.block_rows >
         problem.options.window_left + problem.options.window_right;
}

KeyMaps key_maps(const Rows& rows, const RowsShape& shape) {
  return {.step = key_map(rows, shape, kStepKeys), .piece = key_map(rows, shape, kPieceKeys)};
}

// The inputs are mappable.
void run(const Layout& layout, const CoarseTerm& coarse, int num_sms, const Context& context) {
  const AttentionProblem& problem = layout.problem;
  const int items = layout.head_items.value() * problem.batch * problem.kv_heads;
  const auto scale = tile::LogitScale::of(problem.options);
  Params params{
      .k_maps = key_maps(problem.k, problem.k_shape()),
      .v_maps = key_maps(problem.v, problem.v_shape()),
      .layout = layout,
      .coarse = coarse,
      .scale = scale,
      .items = items,
      .blocks = std::min(items, num_sms),
      .always_exact = !problem.outputs.normalized() || scale.capped() || scale.outer <= 0};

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

}  // namespace

bool suits(const AttentionProblem& problem, int dense_tokens, int dense_keys, int num_sms) {
  const int packed_heads = choose_packed_heads(problem);
  if (!fits(problem, packed_heads)) return false;
  const BlockPattern& blocks = problem.blocks;
  if (is_fp8(problem.q.dtype) && blocks.block_keys % kGroupKeys != 0) return false;
  const bool fills_dense_tiles =
      blocks.block_rows % dense_tokens == 0 && blocks.block_keys % dense_keys == 0;
  if (fills_dense_tiles && !blocks.key_sizes.present()) return false;

  const Layout layout = make_layout(problem, packed_heads, {}, num_sms);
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

  const double tile_blocks =
      blocks_met(std::min(dense_tokens, problem.q_tokens), blocks.block_rows) *
      blocks_met(dense_keys, blocks.block_keys);
  const double dense_waste =
      static_cast<double>(round_up(problem.q_tokens, dense_tokens)) / problem.q_tokens;
  return gathered <=
         kMaskedCost * dense_waste * (1 - std::pow(1 - density_of(blocks), tile_blocks));
}

void launch(const AttentionProblem& problem, int num_sms, const Context& context) {
  run(make_layout(with_mappable_inputs(problem, context), choose_packed_heads(problem), {},
                  num_sms),
      {}, num_sms, context);
}

void launch_video(const VideoProblem& problem, int num_sms, const Context& context) {
  const FineStage fine = video::prepare_fine_stage(problem, fits(problem.attention, 1), context);
  run(make_layout(fine.problem, 1, fine.raster, num_sms), fine.coarse, num_sms, context);
}

}  // namespace foveal::gpu::block_sparse
