// Brings to L2 what the other warps would wait for at the start of an item.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/paged/batch/sm90/jobs.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

FOVEAL_DEVICE void prefetch_entry(const PagedBatch& batch, int request, int column) {
  arch::prefetch_global(
      index_address(batch.table, request * batch.table_stride + column * batch.table.stride));
}

FOVEAL_DEVICE void prefetch_query(const PagedProblem& problem, int token, int head) {
  constexpr int kLineChannels = 64;
  const auto* const query =
      static_cast<const std::uint16_t*>(problem.q.data) + problem.q.strides.offset(0, token, head);
#pragma unroll 1
  for (int channel = 0; channel < problem.head_dim; channel += kLineChannels)
    arch::prefetch_global(query + channel);
}

// Before any item is known, `threads` threads take the start of each table, and the first queries.
FOVEAL_DEVICE void prefetch_batch(const Params& params, int thread) {
  constexpr int kLineColumns = 32;
  const PagedBatch& batch = params.problem.batch;
  if (const int column = thread / params.requests * kLineColumns; column < batch.table_columns)
    prefetch_entry(batch, thread % params.requests, column);
  if (const int token = thread / params.heads; token < batch.tokens)
    prefetch_query(params.problem, token, thread % params.heads);
}

template <class Shared>
FOVEAL_DEVICE void run_scout(const Params& params, Shared& shared) {
  const PagedBatch& batch = params.problem.batch;
  for_each_work(shared, [&](const Work& work, int /*slot*/) {
    const int key = work.keys.end - 1 - tile::lane_index() * (Shared::kTileKeys / 16);
    if (key >= work.keys.begin) prefetch_entry(batch, work.table_row, batch.column_of(key));
#pragma unroll 1
    for (int row = tile::lane_index(); row < work.rows; row += tile::kWarpThreads) {
      const RowPlace at = shared.jobs.place(params, work.job, work.kv_head, work.first_row + row);
      prefetch_query(params.problem, at.token, at.head);
    }
  });
}

}  // namespace foveal::gpu::paged::batch
