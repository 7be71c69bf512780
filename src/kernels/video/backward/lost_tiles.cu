#include "kernels/video/backward/lost_tiles.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/route.h"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu::video {
namespace {

struct DeltaParams {
  RowRuns runs;
  BlockPattern blocks;
  Rows out;
  Rows d_out;
  RowTerms terms;
};

// A run of tokens lies within one tile.
FOVEAL_KERNEL(kRunThreads, 8) void delta_kernel(const FOVEAL_GRID_CONSTANT DeltaParams params) {
  const RunRow row = params.runs.row();
  const BlockPattern& blocks = params.blocks;
  if (blocks.row(row.batch, row.token / blocks.block_rows, row.head).entries == 0) return;
  float dot = 0;
  for_own_channels(params.runs.shape.width, [&](int channel) {
    const Channels out = load_channels(params.out, row.offset(params.out.strides) + channel);
    const Channels d_out = load_channels(params.d_out, row.offset(params.d_out.strides) + channel);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) dot = arch::fma(d_out.values[i], out.values[i], dot);
  });
  dot = tile::sum_over_lanes<kRunLanes>(dot);
  if (arch::thread_index() % kRunLanes > 0) return;
  RowTerm& term = params.terms.of_head(row.batch, row.head)[row.token];
  if (!term.idle()) term.delta = dot;
}

}  // namespace

void redo_lost_tiles(const BackwardProblem& fine, const std::int32_t* counts, const RowTerms& terms,
                     const Call& call) {
  const Context& context = call.context;
  AttentionProblem forward = fine.attention;
  BlockPattern& blocks = forward.blocks;
  blocks.counts = {.narrow = counts, .stride = 1};
  blocks.count_strides = {
      .batch = std::int64_t{forward.heads} * blocks.rows, .token = 1, .head = blocks.rows};
  forward.outputs = {.out = scratch_rows(context, forward.q.dtype, forward.out_shape())};
  run(call.routes.fine_stage, {forward}, call);

  const DeltaParams params{{forward.out_shape()}, blocks, forward.outputs.out, fine.d_out, terms};
  arch::launch<delta_kernel>(params.runs.launch_shape(), context.stream, params);
}

}  // namespace foveal::gpu::video
