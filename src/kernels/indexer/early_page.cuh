// If requests are fewer than thread blocks, the plan will want their first pages soon, so the
// blocks bring those into L2 between them.
#pragma once

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/indexer/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

// For each SM. The card's memory delivers that many in about the time that planning
// takes.
inline constexpr int kPrefetchedPages = 2;

// Between them, the blocks fetch the table's first columns, and usually that is all of it. Once
// keys are on their way, a trip to DRAM takes longer. A whole warp calls it, and does not wait.
FOVEAL_DEVICE void prefetch_table(const ScoreParams& params) {
  constexpr int kLaneColumns = 16;
  const PagedBatch& batch = params.selection.problem.batch;
  const int share = arch::block_index() / params.requests;
  const int column = (share * tile::kWarpThreads + tile::lane_index()) * kLaneColumns;
  if (batch.requests == 0 || column >= batch.table_columns) return;
  arch::prefetch_global(index_address(
      batch.table,
      arch::block_index() % params.requests * batch.table_stride + column * batch.table.stride));
}

// The block's early page number `own` of `pages`, or -1.
FOVEAL_DEVICE int find_early_page(const ScoreParams& params, int own, int pages) {
  const Selection& selection = params.selection;
  const PagedBatch& batch = selection.problem.batch;
  const int request_idx = arch::block_index() % params.requests;
  const int column = arch::block_index() / params.requests * pages + own;
  if (batch.requests == 0 || batch.requests > arch::block_count() || own < 0 || own >= pages ||
      column >= batch.table_columns) {
    return -1;
  }
  const int page = batch.page(request_idx, column);
  return column < blocks_before(selection.request(request_idx).keys) ? page : -1;
}

// A whole warp calls it.
template <int HeadDim>
FOVEAL_DEVICE void prefetch_page(const SelectProblem& problem, int page) {
  constexpr int kBurstBytes = 64;  // what memory delivers at once
  constexpr int kKeyLanes = HeadDim * sizeof(Half) / kBurstBytes;
  const int bytes = is_fp8(problem.keys.dtype) ? 1 : sizeof(Half);
  const int own_byte = tile::lane_index() % kKeyLanes * kBurstBytes;
  if (page < 0 || own_byte >= problem.head_dim * bytes) return;
#pragma unroll 4
  for (int key = tile::lane_index() / kKeyLanes; key < kListBlockKeys;
       key += tile::kWarpThreads / kKeyLanes) {
    arch::prefetch_global(static_cast<const char*>(problem.keys.data) +
                          problem.keys.strides.offset(page, key, 0) * bytes + own_byte);
  }
}

}  // namespace foveal::gpu::indexer
