#include "kernels/video/backward/branches.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/backward_problem.h"
#include "core/fine_recovery.h"
#include "core/tiling.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/row_terms.cuh"
#include "kernels/common/row_terms.h"
#include "kernels/video/backward/tile_grid.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::video {
namespace {

struct BranchParams {
  TileGrid grid;
  int list_length;
  Rows q;
  Rows d_out;
  Rows out;  // the fine stage's, if it was kept
  RowScalars lse;
  Rows gate;
  Rows d_gate;
  Branches branches;
};

// Over a tile's rows.
struct TileSums {
  Channels d_coarse;
  float excess = 0;  // see `rounding_excess`
};

struct WarpSums {
  TileSums of_lane[kTileThreads / tile::kWarpThreads][kSlotLanes];
};

// The whole warp calls it, and each row's first lane gets the result.
FOVEAL_DEVICE RowTerm term_of(const Channels& d_out, const Channels& out, float lse) {
  float dot = 0;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) dot = arch::fma(d_out.values[i], out.values[i], dot);
  const float delta = tile::sum_over_lanes<kSlotLanes>(dot);
  const bool idle = in_whole_row<kSlotLanes>(d_out.all_zero()) || lse == -kInfinity;
  return idle ? RowTerm{} : RowTerm{in_base_2(lse), delta};
}

// `token` is negative for a raster's padding.
FOVEAL_DEVICE void split_row(const BranchParams& params, const TilePlace& place, int slot,
                             int token, const Channels& coarse, TileSums& sums) {
  const DType dtype = params.d_out.dtype;
  const bool in_row = place.channel < params.grid.width;
  const bool subtracts = params.branches.lost_counts != nullptr;
  const bool gated = params.gate.data != nullptr;
  arch::Bytes16 stored_d_out{};
  arch::Bytes16 stored_gate{};
  Channels fine;
  float lse = -kInfinity;
  if (token >= 0 && in_row) {
    lse = params.lse.data[params.lse.strides.offset(place.batch, token, place.head)];
    stored_d_out = *chunk_at(params.d_out, place.offset(params.d_out, token));
    if (gated) stored_gate = *chunk_at(params.gate, place.offset(params.gate, token));
    fine = load_channels(params.out, place.offset(params.out, token));
  }

  const Channels d_out = widened(stored_d_out, dtype);
  const Channels gates = widened(stored_gate, dtype);
  Channels d_gate;
  float excess = 0;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const float gate = gated ? gates.values[i] : 1;
    const float out = fine.values[i];
    if (subtracts) fine.values[i] = arch::fma(-gate, coarse.values[i], out);
    excess += rounding_excess(d_out.values[i], out, fine.values[i]);
    d_gate.values[i] = d_out.values[i] * coarse.values[i];
    // Padding's gate may be NaN.
    if (d_out.values[i] != 0) sums.d_coarse.values[i] += d_out.values[i] * gate;
  }

  const Branches& branches = params.branches;
  const int tiled_token = place.tile * params.grid.tiling.volume + slot;
  const RowTerm term = term_of(d_out, fine, lse);
  if (place.channel == 0) branches.fine_terms.of_head(place.batch, place.head)[tiled_token] = term;
  if (!term.idle()) sums.excess += excess;
  if (in_row && branches.fine_q.data != nullptr) {
    const Rows& copy = branches.fine_q;
    arch::store_global(
        chunk_at(copy, place.offset(copy, tiled_token)),
        term.idle() ? arch::Bytes16{} : *chunk_at(params.q, place.offset(params.q, token)));
  }
  if (in_row && branches.fine_d_out.data != nullptr) {
    const Rows& copy = branches.fine_d_out;
    arch::store_global(chunk_at(copy, place.offset(copy, tiled_token)), stored_d_out);
  }
  if (in_row && token >= 0 && params.d_gate.data != nullptr) {
    store_channels(params.d_gate, place.offset(params.d_gate, token), d_gate);
  }
}

// Adds over the block's slots in a fixed order. Only the first warp gets the sum.
FOVEAL_DEVICE TileSums sum_over_slots(TileSums own) {
  auto& sums = arch::shared_storage<WarpSums>();
  const int warp = tile::warp_index();
  const int lane = tile::lane_index();
#pragma unroll
  for (float& value : own.d_coarse.values) value += arch::shuffle_xor(value, kSlotLanes);
  own.excess = tile::sum_over_lanes<tile::kWarpThreads>(own.excess);
  if (lane < kSlotLanes) sums.of_lane[warp][lane] = own;
  arch::sync_block();
  if (warp > 0) return {};
  for (int other = 1; other < kTileThreads / tile::kWarpThreads; ++other) {
    const TileSums& others = sums.of_lane[other][lane % kSlotLanes];
    own.d_coarse.add(others.d_coarse);
    own.excess += others.excess;
  }
  return own;
}

// Rounds to the precision of `dtype`, but not to fp16's range.
FOVEAL_DEVICE Channels with_precision_of(Channels channels, DType dtype) {
  if (dtype != DType::float16) return widened(narrowed(channels, dtype), dtype);
  // Veltkamp's split, which keeps 11 of fp32's 24 bits.
#pragma unroll
  for (float& value : channels.values) {
    const float raised = arch::rounded_product(value, 0x1p13F + 1);
    value = raised - (raised - value);
  }
  return channels;
}

FOVEAL_KERNEL(kTileThreads, 4) void split_kernel(const FOVEAL_GRID_CONSTANT BranchParams params) {
  const TilePlace place = params.grid.place();
  const Tiling& tiling = params.grid.tiling;
  const Branches& branches = params.branches;
  const bool in_row = place.channel < params.grid.width;
  const std::int64_t coarse_row =
      (std::int64_t{place.batch} * params.grid.heads.value() + place.head) * tiling.count +
      place.tile;
  Channels coarse;
  if (in_row) {
    coarse = load_floats(branches.coarse_out + coarse_row * params.grid.width + place.channel);
  }

  // Padded query rows were computed like real ones.
  const TileBox box = tiling.box(place.tile);
  const int tokens = tiling.is_raster() ? box.size : tiling.volume;
  TileSums sums;
#pragma unroll 1
  for (int slot = place.first_slot; slot < tiling.volume; slot += kRoundSlots) {
    split_row(params, place, slot, slot < tokens ? box.token(slot) : -1, coarse, sums);
  }

  sums = sum_over_slots(sums);
  if (arch::thread_index() >= tile::kWarpThreads) return;
  const Channels d_coarse = with_precision_of(sums.d_coarse, params.d_out.dtype);
  const RowTerm term = term_of(d_coarse, coarse, branches.coarse_lse[coarse_row]);
  if (place.first_slot > 0 || !in_row) return;
  store_channels(branches.coarse_d_out, place.offset(branches.coarse_d_out, place.tile), d_coarse);
  if (place.channel > 0) return;
  branches.coarse_terms.of_head(place.batch, place.head)[place.tile] = term;
  if (branches.lost_counts == nullptr) return;
  branches.lost_counts[coarse_row] = is_lost(sums.excess) ? params.list_length : 0;
}

}  // namespace

void split_branches(const VideoBackwardProblem& problem, const Branches& branches, void* stream) {
  const AttentionProblem& attention = problem.video.attention;
  const BranchParams params{
      .grid = {problem.video.queries, attention.q_shape()},
      .list_length = attention.blocks.list_length,
      .q = attention.q,
      .d_out = problem.d_out,
      .out = branches.lost_counts != nullptr ? attention.outputs.out : problem.video.fine,
      .lse = attention.outputs.lse,
      .gate = problem.video.gate,
      .d_gate = problem.d_gate,
      .branches = branches};
  arch::launch<split_kernel>(params.grid.launch_shape(sizeof(WarpSums)), stream, params);
}

}  // namespace foveal::gpu::video
