// The merge that ends a split-KV call. Its time is all latency, so it is far shorter than the
// general one in merge.cu.
#include "kernels/common/merge_splits.h"

#include <cstdint>
#include <limits>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/merge.h"
#include "kernels/common/split_join.cuh"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;

struct SplitParams {
  SplitLanes lanes;
  int quads;
  Divisor row_quads;
  Divisor heads;
  Divisor tokens;
  StateStack splits;
  FloatVector sinks;
  SoftmaxOutputs outputs;
};

FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void merge_splits_kernel(const FOVEAL_GRID_CONSTANT SplitParams params) {
  const auto& [lanes, quads, row_quads, heads, tokens, splits, sinks, outputs] = params;
  const int warp = arch::block_index() * (kThreads / tile::kWarpThreads) + tile::warp_index();
  const int quad = warp * lanes.warp_quads() + lanes.quad_in_warp();
  const int row = quad / row_quads;
  const int channel = quad % row_quads * kQuadChannels;
  const int head = row % heads;
  const int token = row / heads % tokens;
  const int batch = row / heads / tokens;
  const int width = row_quads.value() * kQuadChannels;
  const std::int64_t out_offset = outputs.out.strides.offset(batch, token, head) + channel;
  std::int64_t state = splits.row_max.strides.offset(batch, token, head) +
                       lanes.first_split() * splits.row_max_stride;

  // A first pass, which reads and writes no results, brings the code into the caches.
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    if (pass == 1) arch::wait_for_previous_kernel();
    const bool works = pass == 1 && quad < quads;
    Quad total = lanes.join_splits<tile::LogBase::kE>(works ? splits.count : 0, [&] {
      const Quad part{{splits.row_max.data[state], splits.row_sum.data[state]},
                      tile::load_vector<kQuadChannels>(static_cast<const float*>(splits.acc.data) +
                                                       state * width + channel)};
      state += splits.row_max_stride << lanes.shift;
      return part;
    });
    tile::RowResult result{total.statistics.reference, total.statistics.sum};
    if (sinks.data != nullptr) result.add_sink(sinks, head);
    if (outputs.normalized()) result.normalize();
#pragma unroll
    for (float& value : total.values.elements) value *= result.factor;
    if (works && lanes.first_split() == 0) {
      tile::store_as(outputs.out.data, outputs.out.dtype, out_offset, total.values.elements);
      if (channel == 0) result.store(outputs, batch, token, head);
    }
  }
}

}  // namespace

void launch_split_merge(const MergeProblem& problem, int num_sms, const Context& context) {
  const RowsShape& shape = problem.shape;
  const StateStack& splits = problem.stacks.front();
  const std::int64_t quads = shape.rows() * (shape.width / kQuadChannels);
  if (!is_aligned(problem.outputs.out, shape) || quads > std::numeric_limits<int>::max() / 2)
    return launch_merge(problem, context);

  const auto blocks = [&](int shift) {
    return static_cast<int>(ceil_div<std::int64_t>(quads << shift, kThreads));
  };
  const SplitLanes lanes = SplitLanes::for_splits(
      splits.count, [&](int shift) { return blocks(shift) <= num_sms * kBlocksPerSm; });
  arch::launch<merge_splits_kernel>(
      {.blocks = blocks(lanes.shift), .threads = kThreads, .overlap_previous = true},
      context.stream,
      SplitParams{lanes, static_cast<int>(quads), Divisor(shape.width / kQuadChannels),
                  Divisor(shape.heads), Divisor(shape.tokens), splits, problem.sinks,
                  problem.outputs});
}

}  // namespace foveal::gpu
