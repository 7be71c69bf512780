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
#include "kernels/common/channels.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {
namespace {

using Quad = tile::Vector<float, 4>;

constexpr int kThreads = 256;

// Enough to fill a card several times. With more tiles than that, a block takes several heads.
constexpr int kBlocksWanted = 4096;

struct SumParams {
  AttentionProblem problem;
  Rows d_q;
  QuerySums sums;
  TileSlots slots;
  Chains chains;
  bool whole_tiles;
  std::uint32_t* tickets_drawn;
  Divisor head_runs;
  int run_heads;
  Divisor chunks;  // of 8 channels, in a row of sums
};

// A block's tile of queries, in a run of heads.
struct SumPlace {
  Side queries;
  Span tile;
  Span summed;  // the tile's queries that have sums
  int slot;
  Span heads;

  FOVEAL_DEVICE explicit SumPlace(const SumParams& params) {
    const int index = arch::block_index() / params.head_runs;
    const Divisor& entry_slots = params.slots.entry_slots();
    const TilePlace place = params.slots.locate(index / entry_slots, index % entry_slots);
    const Sides sides = Sides::of(params.problem, place.sequence);
    queries = sides.queries;
    tile = span_of_tile(place.tile_idx);
    summed = params.chains.take(queries.tokens, sides.keys.tokens) ? Span{}
                                                                   : tile.within(queries.counted);
    slot = params.slots.first_slot(place.sequence) + place.tile_idx;
    const int first_head = arch::block_index() % params.head_runs * params.run_heads;
    heads = Span{first_head, first_head + params.run_heads}.within({0, params.problem.heads});
  }
};

FOVEAL_KERNEL(kThreads, 4) void clear_sums_kernel(const FOVEAL_GRID_CONSTANT SumParams params) {
  arch::allow_next_kernel();
  const SumPlace place(params);
  for (int head = place.heads.begin; place.summed.size() > 0 && head < place.heads.end; ++head) {
    auto* const quads = reinterpret_cast<Quad*>(params.sums.tile(head, place.slot));
    for (int i = arch::thread_index(); i < params.sums.tile_floats / 4; i += kThreads)
      quads[i] = {};
  }
  if (arch::block_index() > 0) return;
  if (arch::thread_index() == 0) *params.tickets_drawn = 0;
  arch::wait_for_previous_kernel();  // since the next kernel waits for this one alone
}

// A thread takes 8 channels of two rows, which four neighbouring lanes of a consumer held.
FOVEAL_KERNEL(kThreads, 4) void store_sums_kernel(const FOVEAL_GRID_CONSTANT SumParams params) {
  const AttentionProblem& problem = params.problem;
  const SumPlace place(params);
  const Side& queries = place.queries;
  const Span summed = place.summed;
  const Span live = place.tile.within({0, queries.tokens});
  const bool has_blanks = live.within(queries.counted).size() < live.size();
  const int first_position = (params.whole_tiles ? place.tile.end : summed.end) - kTileTokens;
  const int half_chunks = params.chunks.value() / kItemTiles;
  constexpr int kRowPairs = kTileTokens / 2;
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  if (summed.size() == 0 && !has_blanks) return;
  for (int task = arch::thread_index();
       task < place.heads.size() * kRowPairs * params.chunks.value(); task += kThreads) {
    const int chunk = task % params.chunks;
    const int row_pair = task / params.chunks % kRowPairs;
    const int head = place.heads.begin + task / params.chunks / kRowPairs;
    if (kChannels * chunk >= problem.head_dim) continue;
    const auto store = [&](int position, const Channels& channels) {
      const std::int64_t offset =
          params.d_q.strides.offset(queries.batch, queries.first_token + position, head);
      store_channels(params.d_q, offset + kChannels * chunk, channels);
    };
    Quad quads[tile::kRowLanes] = {};
    if (summed.size() > 0) {
      const int half = chunk < half_chunks ? 0 : 1;
      const int warp = half * tile::kWarpgroupWarps + row_pair / 8;
      const auto* const source =
          reinterpret_cast<const Quad*>(params.sums.tile(head, place.slot)) +
          (((warp - half) * half_chunks + chunk) * 8 + row_pair % 8) * tile::kRowLanes;
#pragma unroll
      for (int lane = 0; lane < tile::kRowLanes; ++lane) quads[lane] = source[lane];
    }
#pragma unroll
    for (int side = 0; side < tile::kThreadRows; ++side) {
      const int row = row_pair / 8 * tile::kWarpRows + row_pair % 8 + 8 * side;
      Channels channels;
#pragma unroll
      for (int i = 0; i < kChannels; ++i)
        channels.values[i] = quads[i / 2].elements[2 * side + i % 2] * problem.options.scale;
      const int position = first_position + row;
      if (position >= summed.begin && position < summed.end) store(position, channels);

      const int blank = live.begin + row;
      if (blank < live.end && (blank < queries.counted.begin || blank >= queries.counted.end)) {
        store(blank, {});
      }
    }
  }
}

SumParams sum_params(const OnePassParams& params) {
  const int heads = params.problem.heads;
  // Short packed sequences have no sums, so their blocks only search for them.
  const bool mostly_idle = params.problem.q_tokens / kTileTokens < params.problem.batch &&
                           params.problem.cu_seqlens_q.present();
  const int run_heads =
      ceil_div(heads, ceil_div(kBlocksWanted / (mostly_idle ? 4 : 1), params.sums.slots));
  return {params.problem,
          params.gradients.q,
          params.sums,
          params.query_slots,
          params.chains,
          params.meetings.present(),
          params.tickets_drawn,
          Divisor(ceil_div(heads, run_heads)),
          run_heads,
          Divisor(params.sums.tile_floats / kTileTokens / kChannels)};
}

}  // namespace

void clear_query_sums(const OnePassParams& params, void* stream) {
  const SumParams own = sum_params(params);
  const int blocks = params.sums.data != nullptr ? params.sums.slots * own.head_runs.value() : 1;
  arch::launch<clear_sums_kernel>({blocks, kThreads, 0, true}, stream, own);
}

void store_query_sums(const OnePassParams& params, void* stream) {
  const SumParams own = sum_params(params);
  arch::launch<store_sums_kernel>({params.sums.slots * own.head_runs.value(), kThreads, 0, true},
                                  stream, own);
}

}  // namespace foveal::gpu::backward::sm90
