#include "kernels/video/backward/gains.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "kernels/video/power_of_two.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::video {
namespace {

constexpr float kLargestGain = 0x1p40F;

// The largest squared norm in each run of tokens, as [batch, head, run].
struct Peaks {
  float* data;
  RowsShape grid;  // its tokens are runs

  [[nodiscard]] FOVEAL_DEVICE float* of_head(int batch, int head) const {
    return data + (std::int64_t{batch} * grid.heads + head) * grid.tokens;
  }

  // The whole warp calls it.
  [[nodiscard]] FOVEAL_DEVICE float largest(int batch, int kv_head, int kv_heads) const {
    const int group = grid.heads / kv_heads;
    const float* const first = of_head(batch, kv_head * group);
    float peak = 0;
    for (int i = tile::lane_index(); i < group * grid.tokens; i += tile::kWarpThreads) {
      peak = arch::max(peak, first[i]);
    }
    return tile::max_over_lanes<tile::kWarpThreads>(peak);
  }
};

struct PeakParams {
  Rows rows;
  int tokens;
  Peaks peaks;
};

FOVEAL_KERNEL(kRowGridThreads, 8) void peak_kernel(const FOVEAL_GRID_CONSTANT PeakParams params) {
  constexpr int kWarpRows = tile::kWarpThreads / kRunLanes;
  const RowsShape& grid = params.peaks.grid;
  const GridRow run(grid);
  if (run.batch >= grid.batch) return;
  float peak = 0;
  for (int row = tile::lane_index() / kRunLanes; row < kRunTokens; row += kWarpRows) {
    const int token = run.token * kRunTokens + row;
    float squares = 0;
    for_own_channels(token < params.tokens ? grid.width : 0, [&](int channel) {
      const Channels own = load_channels(
          params.rows, params.rows.strides.offset(run.batch, token, run.head) + channel);
#pragma unroll
      for (const float value : own.values) squares = arch::fma(value, value, squares);
    });
    squares = tile::sum_over_lanes<kRunLanes>(squares);
    // A row that is not finite stays so under any gain.
    if (squares < kInfinity) peak = arch::max(peak, squares);
  }
  peak = tile::max_over_lanes<tile::kWarpThreads>(peak);
  if (tile::lane_index() == 0) params.peaks.of_head(run.batch, run.head)[run.token] = peak;
}

Peaks find_peaks(const Rows& rows, const RowsShape& shape, const Context& context) {
  const RowsShape grid{shape.batch, ceil_div(shape.tokens, kRunTokens), shape.heads, shape.width};
  const Peaks peaks{scratch<float>(context, grid.rows()), grid};
  arch::launch<peak_kernel>(row_grid(grid), context.stream, PeakParams{rows, shape.tokens, peaks});
  return peaks;
}

struct GainParams {
  Peaks d_out;
  Peaks v;
  RowsShape grid;  // one token
  float* gains;
};

// No weight is above 1, so no element of dS is above 2 |d_out| |v|.
FOVEAL_KERNEL(kRowGridThreads, 1) void gain_kernel(const FOVEAL_GRID_CONSTANT GainParams params) {
  const GridRow at(params.grid);
  if (at.batch >= params.grid.batch) return;
  const int kv_heads = params.grid.heads;
  const float d_out = params.d_out.largest(at.batch, at.head, kv_heads);
  const float v = params.v.largest(at.batch, at.head, kv_heads);
  const float room =
      0x1p15F * arch::reciprocal_sqrt(d_out) * arch::reciprocal_sqrt(arch::max(4 * v, 1));
  if (tile::lane_index() > 0) return;
  params.gains[at.batch * kv_heads + at.head] =
      power_of_two_in(std::min(room, float{kLargestGain}));
}

struct ScaleParams {
  RowRuns runs;
  Rows source;
  Rows target;
  RowTerms terms;
  Gains gains;
};

FOVEAL_KERNEL(kRunThreads, 4) void scale_kernel(const FOVEAL_GRID_CONSTANT ScaleParams params) {
  const RowsShape& shape = params.runs.shape;
  const RunRow row = params.runs.row();
  if (row.token >= shape.tokens) return;
  const float gain = params.gains.at(row.batch, row.head, shape.heads);
  for_own_channels(shape.width, [&](int channel) {
    Channels scaled;
    scaled.add(load_channels(params.source, row.offset(params.source.strides) + channel), gain);
    store_channels(params.target, row.offset(params.target.strides) + channel, scaled);
  });
  if (arch::thread_index() % kRunLanes == 0)
    params.terms.of_head(row.batch, row.head)[row.token].delta *= gain;
}

}  // namespace

Gains apply_gains(const Rows& d_out, const BackwardProblem& problem, const RowTerms& terms,
                  const Context& context) {
  const AttentionProblem& attention = problem.attention;
  const RowsShape grid{attention.batch, 1, attention.kv_heads, 1};
  const GainParams choice{.d_out = find_peaks(d_out, attention.out_shape(), context),
                          .v = find_peaks(attention.v, attention.v_shape(), context),
                          .grid = grid,
                          .gains = scratch<float>(context, grid.rows())};
  arch::launch<gain_kernel>(row_grid(grid), context.stream, choice);

  const ScaleParams scaling{
      {attention.out_shape()}, d_out, problem.d_out, terms, {choice.gains, attention.kv_heads}};
  arch::launch<scale_kernel>(scaling.runs.launch_shape(), context.stream, scaling);
  return scaling.gains;
}

}  // namespace foveal::gpu::video
