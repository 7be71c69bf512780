#include "kernels/backward/sm90/busy_rows.h"

#include <algorithm>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {
namespace {

struct BusyParams {
  RowTerms terms;
  BusyRows busy;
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

FOVEAL_KERNEL(kRowGridThreads, 1) void busy_kernel(const FOVEAL_GRID_CONSTANT BusyParams params) {
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  const GridRow at(params.grid);
  if (at.batch >= params.grid.batch) return;
  const Span busy = busy_rows(params.terms.of_head(at.batch, at.head),
                              span_of_tile(at.token).within({0, params.terms.tokens}));
  if (tile::lane_index() == 0)
    params.busy.of(at.batch * params.grid.heads + at.head, at.token) = busy;
}

}  // namespace

BusyRows find_busy_rows(const AttentionProblem& problem, const RowTerms& terms,
                        const Context& context) {
  const RowsShape grid{problem.batch, ceil_div(problem.q_tokens, kTileTokens), problem.heads, 1};
  const BusyRows busy{scratch<Span>(context, grid.rows()), grid.tokens};
  arch::LaunchShape shape = row_grid(grid);
  shape.overlap_previous = true;
  arch::launch<busy_kernel>(shape, context.stream, BusyParams{terms, busy, grid});
  return busy;
}

}  // namespace foveal::gpu::backward::sm90
