#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/marks.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {
namespace {

struct MarkParams {
  BlockPattern blocks;
  RowTerms terms;
  TileMarks marks;
  RowsShape grid;  // its tokens are tiles
};

FOVEAL_DEVICE Span busy_rows(const RowTerm* terms, Span rows) {
  Span busy{rows.end, rows.begin};
  for (int row = rows.begin + tile::lane_index(); row < rows.end; row += tile::kWarpThreads) {
    if (!terms[row].idle()) busy = {std::min(busy.begin, row), row + 1};
  }
#pragma unroll
  for (int distance = 1; distance < tile::kWarpThreads; distance *= 2) {
    busy = {std::min(busy.begin, arch::shuffle_xor(busy.begin, distance)),
            std::max(busy.end, arch::shuffle_xor(busy.end, distance))};
  }
  return busy.within(rows);
}

FOVEAL_KERNEL(kRowGridThreads, 1) void mark_kernel(const FOVEAL_GRID_CONSTANT MarkParams params) {
  arch::allow_next_kernel();
  const GridRow at(params.grid);
  if (at.batch >= params.grid.batch) return;
  const TileMarks& marks = params.marks;
  const BlockPattern& blocks = params.blocks;
  const std::int64_t index = marks.index(at.batch * params.grid.heads + at.head, at.token);
  const int lane = tile::lane_index();

  std::uint32_t* const words = marks.columns + index * marks.words;
  for (int word = lane; word < marks.words; word += tile::kWarpThreads) words[word] = 0;
  arch::sync_warp();
  const BlockRow row = blocks.row(at.batch, at.token * kTileTokens / blocks.block_rows, at.head);
  for (int entry = lane; entry < row.entries; entry += tile::kWarpThreads) {
    const int column = blocks.column(row, entry);
    if (column >= 0) arch::atomic_or(words + column / 32, 1U << (column % 32));
  }

  const Span busy = busy_rows(params.terms.of_head(at.batch, at.head),
                              span_of_tile(at.token).within({0, params.terms.tokens}));
  if (lane == 0) marks.busy[index] = busy;
}

}  // namespace

TileMarks mark_tiles(const AttentionProblem& problem, const RowTerms& terms,
                     const Context& context) {
  const RowsShape grid{problem.batch, ceil_div(problem.q_tokens, kTileTokens), problem.heads, 1};
  const int words = ceil_div(problem.blocks.columns, 32);
  const TileMarks marks{.columns = scratch<std::uint32_t>(context, grid.rows() * words),
                        .busy = scratch<Span>(context, grid.rows()),
                        .words = words,
                        .tiles = grid.tokens,
                        .column_tiles = Divisor(problem.blocks.block_keys / kTileTokens)};
  arch::launch<mark_kernel>(row_grid(grid), context.stream,
                            MarkParams{problem.blocks, terms, marks, grid});
  return marks;
}

}  // namespace foveal::gpu::backward::sm90
