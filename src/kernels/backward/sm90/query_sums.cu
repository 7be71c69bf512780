#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/query_sums.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {
namespace {

using Quad = tile::Vector<float, 4>;

constexpr int kThreads = 256;

struct StoreParams {
  AttentionProblem problem;
  Rows d_q;
  QuerySums sums;
  TileSlots slots;
  Divisor heads;
};

// A thread takes 8 channels of two rows, which four neighbouring lanes of a consumer held.
FOVEAL_KERNEL(kThreads, 1) void store_sums_kernel(const FOVEAL_GRID_CONSTANT StoreParams params) {
  const AttentionProblem& problem = params.problem;
  const int head = arch::block_index() % params.heads;
  const int slot = arch::block_index() / params.heads;
  const Divisor& entry_slots = params.slots.entry_slots();
  const TilePlace place = params.slots.locate(slot / entry_slots, slot % entry_slots);
  const Side queries = Sides::of(problem, place.sequence).queries;
  const auto store = [&](int position, int chunk, const float (&values)[8]) {
    const std::int64_t offset =
        params.d_q.strides.offset(queries.batch, queries.first_token + position, head) + 8 * chunk;
    if (8 * chunk >= problem.head_dim) return;
    if (params.d_q.dtype != DType::float32) {
      tile::store_as(params.d_q.data, params.d_q.dtype, offset, values);
      return;
    }
    auto* const target = static_cast<float*>(params.d_q.data) + offset;
    tile::store_vector<4>(target, {{values[0], values[1], values[2], values[3]}});
    tile::store_vector<4>(target + 4, {{values[4], values[5], values[6], values[7]}});
  };

  const Span own = span_of_tile(place.tile_idx);
  const Span blank = own.within({0, queries.tokens});
  const Span summed =
      Span{own.begin + queries.counted.begin, own.end + queries.counted.begin}.within(
          queries.counted);
  const int chunks = params.sums.tile_floats / kTileTokens / 8;
  const int half_chunks = chunks / OnePassParams::kWarpgroups;
  arch::wait_for_previous_kernel();
  for (int task = arch::thread_index(); task < chunks * kTileTokens / 2; task += kThreads) {
    const int chunk = task & (chunks - 1);
    const int row_pair = task / chunks;
    const int warp = chunk / half_chunks * tile::kWarpgroupWarps + row_pair / 8;
    Quad quads[tile::kRowLanes] = {};
    if (summed.size() > 0) {
      const auto* const source =
          reinterpret_cast<const Quad*>(
              params.sums.tile(head, params.slots.first_slot(place.sequence) + place.tile_idx)) +
          ((warp * half_chunks + chunk % half_chunks) * 8 + row_pair % 8) * tile::kRowLanes;
#pragma unroll
      for (int lane = 0; lane < tile::kRowLanes; ++lane) quads[lane] = source[lane];
    }
#pragma unroll
    for (int side = 0; side < tile::kThreadRows; ++side) {
      const int row = row_pair / 8 * tile::kWarpRows + row_pair % 8 + 8 * side;
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = quads[i / 2].elements[2 * side + i % 2] * problem.options.scale;
      const int position = summed.end - kTileTokens + row;
      if (position >= summed.begin) store(position, chunk, values);

      const int unsummed = blank.begin + row;
      if (unsummed < blank.end &&
          (unsummed < queries.counted.begin || unsummed >= queries.counted.end)) {
        store(unsummed, chunk, {});
      }
    }
  }
}

}  // namespace

void store_query_sums(const OnePassParams& params, void* stream) {
  const int heads = params.problem.heads;
  arch::launch<store_sums_kernel>(
      {.blocks = params.sums.slots * heads, .threads = kThreads, .overlap_previous = true}, stream,
      StoreParams{params.problem, params.gradients.q, params.sums, params.query_slots,
                  Divisor(heads)});
}

}  // namespace foveal::gpu::backward::sm90
