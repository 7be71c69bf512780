// A warp takes one row of blocks, and its lanes share out the entries.
#include "kernels/masks/seen_keys.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"
#include "kernels/masks/bit_range.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kWordKeys = 32;
constexpr int kChunkWords = 4;

struct SeenParams {
  AttentionProblem problem;
  SeenKeys seen;
  RowsShape grid;  // its tokens are rows of blocks
};

FOVEAL_KERNEL(kRowGridThreads, 1)
void seen_keys_kernel(const FOVEAL_GRID_CONSTANT SeenParams params) {
  const AttentionProblem& problem = params.problem;
  const BlockPattern& blocks = problem.blocks;
  const GridRow at(params.grid);
  if (at.batch >= params.grid.batch) return;
  const Sequence sequence = problem.sequence(at.batch);
  const int first_query = at.token * blocks.block_rows;
  if (first_query >= sequence.live_queries) return;
  const TokenRange window = keys_in_window(
      problem, sequence,
      {first_query, std::min(blocks.block_rows, sequence.live_queries - first_query)});
  std::uint32_t* const words =
      params.seen.row(at.batch, at.head / (problem.heads / problem.kv_heads));

  const BlockRow row = blocks.row(at.batch, at.token, at.head);
  for (int entry = tile::lane_index(); entry < row.entries; entry += tile::kWarpThreads) {
    const int column = blocks.column(row, entry);
    if (column < 0) continue;
    const TokenRange keys = blocks.keys_of(column, window.first + window.count);
    const int begin = std::max(keys.first, window.first);
    const int end = keys.first + keys.count;
    if (begin >= end) continue;
#pragma unroll 1
    for (int first = begin & -kWordKeys; first < end; first += kWordKeys) {
      arch::atomic_or(words + first / kWordKeys, bits_between(begin - first, end - first));
    }
  }
}

}  // namespace

SeenKeys find_seen_keys(const AttentionProblem& problem, const Context& context) {
  const BlockPattern& blocks = problem.blocks;
  const int batch = blocks.varies_by_batch() || problem.is_ragged() ? problem.batch : 1;
  const int chunks = ceil_div(problem.kv_tokens, kChunkWords * kWordKeys);
  const RowsShape shape{batch, 1, blocks.varies_by_head() ? problem.kv_heads : 1,
                        chunks * kChunkWords};
  const SeenKeys seen{scratch<std::uint32_t>(context, shape.rows() * shape.width),
                      used_strides(shape.contiguous_strides(), shape)};
  clear(seen.words, shape.rows() * chunks, context.stream);
  const RowsShape grid{batch, blocks.rows, blocks.varies_by_head() ? problem.heads : 1, 1};
  arch::launch<seen_keys_kernel>(row_grid(grid), context.stream, SeenParams{problem, seen, grid});
  return seen;
}

}  // namespace foveal::gpu
