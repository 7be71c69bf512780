// Joins the pieces of each unit that was split; see split_join.cuh.
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/latent_problem.h"
#include "kernels/common/split_join.cuh"
#include "kernels/latent/sm80/params.h"
#include "kernels/latent/sm80/results.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm80 {
namespace {

constexpr int kMergeThreads = kLatentChannels / kQuadChannels;
constexpr int kMergeBlocksPerSm = 6;

// A row has 2^shift blocks.
struct MergeParams {
  Params call;
  SplitLanes lanes;
  Divisor unit_rows;
  Divisor heads;
};

FOVEAL_KERNEL(kMergeThreads, kMergeBlocksPerSm)
void merge_pieces_kernel(const FOVEAL_GRID_CONSTANT MergeParams params) {
  const Params& call = params.call;
  const LatentProblem& problem = call.problem;
  const int shift = params.lanes.shift;
  const int entry = (arch::block_index() >> shift) / params.unit_rows;
  const int unit_row = (arch::block_index() >> shift) % params.unit_rows;
  const int index = unit_row / params.heads;
  const int head = unit_row % params.heads;
  const int head_set = head / call.tile_heads;
  const int row = index * call.tile_heads.value() + head % call.tile_heads;
  const int warp =
      (arch::block_index() & ((1 << shift) - 1)) * (kMergeThreads / tile::kWarpThreads) +
      arch::thread_index() / tile::kWarpThreads;
  const int channel =
      (warp * params.lanes.warp_quads() + params.lanes.quad_in_warp()) * kQuadChannels;
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const SplitUnit unit = call.split_units[entry];
  if (index >= unit.tokens) return;

  int piece = params.lanes.first_split();
  float largest = -kInfinity;
  Quad total = params.lanes.join_splits<tile::LogBase::kTwo>(unit.pieces, [&] {
    const std::int64_t partial =
        call.partial_row(call.partial_slot(unit.first_share + piece, piece == 0), head_set, row);
    const RowState state = call.partial_states[partial];
    largest = arch::max(largest, state.largest);
    piece += 1 << shift;
    return Quad{{state.reference, state.sum},
                tile::load_vector<kQuadChannels>(call.partial_values + partial * kLatentChannels +
                                                 channel)};
  });
  if (problem.max_logits.data != nullptr)
    largest = tile::max_over_lanes<tile::kWarpThreads>(largest);
  if (params.lanes.first_split() != 0) return;
  const int token = unit.first_token + index;
  const float factor =
      finish_row(problem, {total.statistics.reference, total.statistics.sum, largest}, token, head,
                 channel == 0);
#pragma unroll
  for (int i = 0; i < kQuadChannels; ++i) total.values.elements[i] *= factor;
  tile::store_as(problem.out.data, problem.out.dtype,
                 problem.out.strides.offset(0, token, head) + channel, total.values.elements);
}

}  // namespace

void launch_merge(const Params& params, int num_sms, void* stream) {
  const LatentProblem& problem = params.problem;
  const int unit_rows = params.unit_tokens.value() * problem.heads;
  const int rows = (params.entries_are_tokens ? problem.tokens() : params.most_shares) * unit_rows;
  const SplitLanes lanes = SplitLanes::for_splits(
      params.most_shares, [&](int shift) { return rows << shift <= num_sms * kMergeBlocksPerSm; });
  arch::launch<merge_pieces_kernel>(
      {.blocks = rows << lanes.shift, .threads = kMergeThreads, .overlap_previous = true}, stream,
      MergeParams{params, lanes, Divisor(unit_rows), Divisor(problem.heads)});
}

}  // namespace foveal::gpu::latent::sm80
