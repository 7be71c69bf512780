// Joins the splits of a tile; see split_join.cuh.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "kernels/common/split_join.cuh"
#include "kernels/paged/decode/sm80/kernels.h"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/decode/sm80/results.cuh"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {
namespace {

constexpr int kMergeThreads = 128;
constexpr int kMergeBlocksPerSm = 6;

struct MergeParams {
  Params call;
  SplitLanes lanes;
  Divisor row_quads;
  Divisor share_blocks;
  std::int64_t statistics_stride;  // from one of a lane's splits to its next
  std::int64_t values_stride;
};

FOVEAL_KERNEL(kMergeThreads, kMergeBlocksPerSm)
void merge_splits_kernel(const FOVEAL_GRID_CONSTANT MergeParams params) {
  const Params& call = params.call;
  const Plan& plan = call.plan;
  // Tiles that the host has cut are known at once, so their addresses are ready before the wait.
  if (call.items != nullptr) arch::wait_for_previous_kernel();
  const int share_idx = arch::block_index() / params.share_blocks;
  const int tile_idx = share_idx / plan.head_sets;
  const Share share(
      plan, call.items != nullptr ? call.split_tiles[tile_idx] : call.regular_item(tile_idx, 0),
      share_idx % plan.head_sets);

  const int first_split = params.lanes.first_split();
  const int warp =
      (arch::block_index() % params.share_blocks * kMergeThreads + arch::thread_index()) /
      tile::kWarpThreads;
  const int quad = warp * params.lanes.warp_quads() + params.lanes.quad_in_warp();
  const int row = quad / params.row_quads;
  const int channel = quad % params.row_quads * kQuadChannels;
  const int splits = row < share.rows ? share.item.splits : 0;
  // Block 0 always stays, so that this kernel cannot end before the one ahead of it.
  if (!arch::any_lane(splits > 0) && arch::block_index() != 0) return;

  const std::int64_t first_row = share.partial_row(plan, first_split, row);
  const Statistics* statistics = call.partial_statistics + first_row;
  const float* values = call.partial_rows + first_row * call.problem.value_dim + channel;
  const int token = share.token(plan, row);
  const int head = share.head(plan, row);
  const Rows& out = call.problem.outputs.out;
  const std::int64_t out_offset = out.strides.offset(share.item.request, token, head) + channel;

  // Code and parameters are cold, and the kernel ahead is still at work. So a first pass, which
  // reads and writes no results, brings them into the caches.
#pragma unroll 1
  for (int pass = call.items != nullptr ? 1 : 0; pass < 2; ++pass) {
    if (pass == 1) arch::wait_for_previous_kernel();
    Quad total = params.lanes.join_splits<tile::LogBase::kTwo>(pass * splits, [&] {
      const Statistics stored = *statistics;
      const Quad part{{stored.maximum, stored.sum}, tile::load_vector<kQuadChannels>(values)};
      statistics += params.statistics_stride;
      values += params.values_stride;
      return part;
    });
    if (pass == 1 && splits > 0 && first_split == 0) {
      const float factor =
          finish_row(call.problem, total.statistics, share.item.request, token, head, channel == 0);
#pragma unroll
      for (int i = 0; i < kQuadChannels; ++i) total.values.elements[i] *= factor;
      tile::store_as(out.data, out.dtype, out_offset, total.values.elements);
    }
  }
}

}  // namespace

void launch_merge(const Params& params, int num_sms, void* stream) {
  const Plan& plan = params.plan;
  const int row_quads = params.problem.value_dim / kQuadChannels;
  const int shares = plan.split_tiles * plan.head_sets.value();
  const auto share_blocks = [&](int split_shift) {
    return ceil_div(plan.tile_rows() * row_quads << split_shift, kMergeThreads);
  };
  const int most_splits =
      params.items != nullptr ? std::min(plan.partials, plan.most_stages) : plan.splits.value();
  const SplitLanes lanes = SplitLanes::for_splits(most_splits, [&](int shift) {
    return shares * share_blocks(shift) <= num_sms * kMergeBlocksPerSm;
  });
  const int shift = lanes.shift;
  const std::int64_t stride = std::int64_t{plan.head_sets.value()} * plan.tile_rows() << shift;
  arch::launch<merge_splits_kernel>(
      {.blocks = shares * share_blocks(shift), .threads = kMergeThreads, .overlap_previous = true},
      stream,
      MergeParams{params, lanes, Divisor(row_quads), Divisor(share_blocks(shift)), stride,
                  stride * params.problem.value_dim});
}

}  // namespace foveal::gpu::paged::decode::sm80
