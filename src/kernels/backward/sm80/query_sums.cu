#include "kernels/backward/sm80/query_sums.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/backward/sm80/params.h"
#include "kernels/common/block_count.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {
namespace {

constexpr int kDeliveryWarps = 8;

struct Delivery {
  QuerySums sums;
  Rows d_q;
  RowsShape shape;
  Divisor head_runs;
  Divisor heads;
  int runs;
  float scale;
};

// A warp takes a run of tokens.
FOVEAL_KERNEL(kDeliveryWarps* tile::kWarpThreads, 4)
void deliver_query_sums_kernel(const FOVEAL_GRID_CONSTANT Delivery params) {
  const int run = arch::block_index() * kDeliveryWarps + tile::warp_index();
  const int line = run / params.head_runs;
  const int batch = line / params.heads;
  const int head = line % params.heads;
  const int token = run % params.head_runs * QuerySums::kRunTokens + tile::fragment_row(0);
  if (run >= params.runs || token >= params.shape.tokens) return;
  const float* const sums = params.sums.of_token(batch, head, token);
#pragma unroll 4
  for (int group = tile::lane_index() % tile::kRowLanes; 8 * group < params.shape.width;
       group += tile::kRowLanes) {
    Channels channels;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto four = tile::load_vector<4>(sums + QuerySums::offset_of(group, side));
#pragma unroll
      for (int i = 0; i < 4; ++i) channels.values[2 * i + side] = four.elements[i] * params.scale;
    }
    store_channels(params.d_q, params.d_q.strides.offset(batch, token, head) + 8 * group, channels);
  }
}

}  // namespace

QuerySums new_query_sums(const AttentionProblem& problem, const Context& context) {
  QuerySums sums{.heads = problem.heads,
                 .head_runs = ceil_div(problem.q_tokens, QuerySums::kRunTokens)};
  const std::int64_t count =
      std::int64_t{problem.q_shape().batch} * sums.heads * sums.head_runs * QuerySums::kRunFloats;
  sums.data = scratch<float>(context, count);
  clear(sums.data, count / 4, context.stream);
  return sums;
}

void deliver(const QuerySums& sums, const BackwardProblem& problem, void* stream) {
  const RowsShape shape = problem.attention.q_shape();
  const int runs = block_count(std::int64_t{shape.batch} * shape.heads * sums.head_runs);
  arch::launch<deliver_query_sums_kernel>(
      {(runs - 1) / kDeliveryWarps + 1, kDeliveryWarps * tile::kWarpThreads}, stream,
      Delivery{sums, problem.gradients.q, shape, Divisor(sums.head_runs), Divisor(shape.heads),
               runs, problem.attention.options.scale});
}

}  // namespace foveal::gpu::backward::sm80
