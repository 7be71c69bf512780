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
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "kernels/forward/sm90/block_sparse/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {

template <class T>
FOVEAL_DEVICE void prefetch_row(const T* row, int width) {
  constexpr int kLineElements = 128 / sizeof(T);
#pragma unroll 1
  for (int column = 0; column < width; column += kLineElements) arch::prefetch_global(row + column);
}

template <class T>
FOVEAL_DEVICE void prefetch_row(const Rows& rows, int width, int batch, int token, int head) {
  if (rows.data == nullptr) return;
  prefetch_row(static_cast<const T*>(rows.data) + rows.strides.offset(batch, token, head), width);
}

// A head's parted items are its longest, and come first. The last head's go one head earlier still,
// so that the call does not end with them.
FOVEAL_DEVICE int item_of(const Params& params, int ticket) {
  const int all = params.layout.head_items.value();
  const int parted = params.layout.parted_items;
  const int place = ticket - (params.items - 2 * all);
  if (params.items == all || place < parted || place >= all + parted) return ticket;
  return ticket - parted + (place < 2 * parted ? all : 0);
}

// Two lanes describe each warp's rows.
template <class T>
FOVEAL_DEVICE void describe_rows(const Params& params, int batch, int kv_head, int item,
                                 Work& work) {
  constexpr int kLaneRows = tile::kWarpRows / 2;
  const Layout& layout = params.layout;
  const int lane = tile::lane_index();
  const int warp = std::min(lane / 2, kItemWarps - 1);
  const RowPart rows = layout.part(kv_head, item, warp);

  const Sight sight = layout.sight(batch);
  int clear_begin = 0;
  int clear_end = kMaxKeys;
  if (rows.tokens > 0) {
    const int last = rows.first_token() + rows.tokens - 1;
    clear_begin = sight.window.begin + last;
    clear_end = last < sight.live_tokens ? sight.window.end + rows.first_token() : 0;
  }
#pragma unroll
  for (int distance = 2; distance < tile::kWarpThreads; distance *= 2) {
    clear_begin = std::max(clear_begin, arch::shuffle_xor(clear_begin, distance));
    clear_end = std::min(clear_end, arch::shuffle_xor(clear_end, distance));
  }
  if (lane == 0) {
    work.sight = sight;
    work.clear_begin = clear_begin;
    work.clear_end = clear_end;
  }
  if (lane >= 2 * kItemWarps) return;

  const int first_row = (lane & (2 * rows.warps - 1)) * kLaneRows;
  if (lane % 2 == 0) {
    work.first_head[warp] = rows.first_head;
    work.block_row[warp] = rows.block_row;
    work.first_row[warp] = static_cast<std::uint8_t>(first_row);
  }
  if (first_row == 0 && params.coarse.output != nullptr) {
    prefetch_row(params.coarse.row(params.layout.problem, batch, rows.first_head, rows.block_row),
                 layout.problem.value_dim);
  }
#pragma unroll 1
  for (int row = 0; row < kLaneRows; ++row) {
    const int index = (first_row + row) / layout.packed_heads;
    const int token = index < rows.tokens ? layout.token(rows, index) : Work::kNoToken;
    work.tokens[lane * kLaneRows + row] = token;
    if (token == Work::kNoToken) continue;
    const int head = rows.first_head + (first_row + row) % layout.packed_heads;
    prefetch_row<T>(layout.problem.q, layout.problem.head_dim, batch, token, head);
    prefetch_row<T>(params.coarse.gate, layout.problem.value_dim, batch, token, head);
  }
}

template <class T>
FOVEAL_DEVICE void describe(const Params& params, int item_idx, Work& work) {
  const Layout& layout = params.layout;
  const int item = item_idx % layout.head_items;
  const int batch = item_idx / layout.head_items / layout.kv_heads;
  const int kv_head = item_idx / layout.head_items % layout.kv_heads;
  describe_rows<T>(params, batch, kv_head, item, work);

  // The plan's kernel lets this one start only after all earlier ones, so only the plan is awaited.
  arch::wait_for_previous_kernel();
  if (tile::lane_index() != 0) return;
  const StepList list = params.plan.list(batch, kv_head, item);
  work.steps = params.plan.steps + list.first;
  work.choices = item < layout.parted_items ? params.plan.choices + list.first : nullptr;
  work.step_count = list.count;
  work.batch = batch;
  work.kv_head = kv_head;
  if (list.count > 0) arch::prefetch_global(work.steps);
}

template <class Shared>
FOVEAL_DEVICE void run_scheduler(const Params& params, Shared& shared) {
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
      describe<typename Shared::Element>(params, item_of(params, static_cast<int>(ticket)), work);
    } else if (leads) {
      work.step_count = -1;
    }
    arch::sync_warp();
    if (leads) arch::arrive(shared.work_ring.full[at.slot]);
    if (!exists) return;
  }
}

}  // namespace foveal::gpu::block_sparse
