// The scheduler warp: draws work items and describes them. Items go head by head, for L2.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "core/attention_problem.h"
#include "core/views.h"
#include "kernels/sparse/layout.h"
#include "kernels/sparse/params.h"
#include "kernels/sparse/steps.h"
#include "kernels/sparse/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::sparse {

template <class T>
FOVEAL_DEVICE void prefetch_row(const Rows& rows, int width, int batch, int token, int head) {
  constexpr int kLineElements = 128 / sizeof(T);
  if (rows.data == nullptr) return;
  const T* const row = static_cast<const T*>(rows.data) + rows.strides.offset(batch, token, head);
#pragma unroll 1
  for (int column = 0; column < width; column += kLineElements) arch::prefetch_global(row + column);
}

template <class T>
FOVEAL_DEVICE void describe(const Params& params, int ticket, Work& work) {
  const Layout& layout = params.layout;
  const int item = ticket % layout.head_items;
  const int batch = ticket / layout.head_items / layout.kv_heads;
  const int kv_head = ticket / layout.head_items % layout.kv_heads;
  const int lane = tile::lane_index();
  if (lane == 0) {
    const StepList list = params.plan.list(batch, kv_head, item);
    work.steps = params.plan.steps + list.first;
    work.step_count = list.count;
    work.batch = batch;
    work.kv_head = kv_head;
    work.sight = layout.sight(batch);
    work.clear_begin = 0;
    work.clear_end = kMaxKeys;
    if (list.count > 0) arch::prefetch_global(work.steps);
  }

#pragma unroll 1
  for (int tile_idx = 0; tile_idx < kItemTiles; ++tile_idx) {
    const RowTile rows = layout.tile(kv_head, item * kItemTiles + tile_idx);
    if (lane == 0) {
      work.first_head[tile_idx] = rows.first_head;
      work.block_row[tile_idx] = rows.block_row;
      if (rows.tokens > 0) {
        const int last = rows.first_token() + rows.tokens - 1;
        const int end = last < work.sight.live_tokens ? work.sight.end + rows.first_token() : 0;
        work.clear_begin = std::max(work.clear_begin, work.sight.begin + last);
        work.clear_end = std::min(work.clear_end, end);
      }
    }
#pragma unroll 1
    for (int row = lane; row < kTileRows; row += tile::kWarpThreads) {
      const int index = row / layout.packed_heads;
      const int token = index < rows.tokens ? layout.token(rows, index) : Work::kNoToken;
      work.tokens[tile_idx * kTileRows + row] = token;
      if (token == Work::kNoToken) continue;
      const int head = rows.first_head + row % layout.packed_heads;
      prefetch_row<T>(layout.problem.q, layout.problem.head_dim, batch, token, head);
      prefetch_row<T>(params.coarse.gate, layout.problem.value_dim, batch, token, head);
    }
  }
}

template <class Shared>
FOVEAL_DEVICE void run_scheduler(const Params& params, Shared& shared) {
  arch::wait_for_previous_kernel();
  tile::RingCursor<Shared::kWorkSlots> cursor;
  const bool leads = tile::lane_index() == 0;
  for (bool first = true;; first = false) {
    const auto at = cursor.take();
    Work& work = shared.work[at.slot];
    shared.work_ring.wait_empty(at);
    auto ticket = static_cast<std::uint32_t>(arch::block_index());
    if (!first) {
      ticket = leads ? arch::atomic_add(params.plan.tickets_drawn, 1) : 0;
      ticket = arch::shuffle(ticket, 0) + params.blocks;
    }
    const bool exists = ticket < static_cast<std::uint32_t>(params.items);
    if (exists) {
      describe<typename Shared::Element>(params, static_cast<int>(ticket), work);
    } else if (leads) {
      work.step_count = -1;
    }
    arch::sync_warp();
    if (leads) arch::arrive(shared.work_ring.full[at.slot]);
    if (!exists) return;
  }
}

}  // namespace foveal::gpu::sparse
