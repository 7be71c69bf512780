// Attention of a few rows over a paged cache: out = softmax(scale * Q K^T) V. Memory is the limit.
//
// A block has up to 64 rows (see params.h) and four equal warps. Each warp copies a quarter of a
// stage, two stages ahead. With 16 rows, each then attends to a quarter of the stage's keys; with
// 64, each has 16 rows and all the keys, and skips the blocks that its tokens do not list.
//
// There is one barrier for each stage. It says that the stage has landed, and that the slot of the
// stage before is free.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/paged/decode/sm80/epilogue.cuh"
#include "kernels/paged/decode/sm80/kernels.h"
#include "kernels/paged/decode/sm80/loader.cuh"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/decode/sm80/stages.cuh"
#include "kernels/paged/decode/sm80/storage.cuh"
#include "kernels/paged/decode/sm80/warp_rows.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

// The list leads to the table, and the table to the keys. Meanwhile these come from DRAM.
FOVEAL_DEVICE void prefetch_inputs(const Params& params, const Share& share) {
  constexpr int kColumnsPerThread = 16;
  constexpr int kLineChannels = 64;
  const PagedProblem& problem = params.problem;
  const PagedBatch& batch = problem.batch;
  const int thread = arch::thread_index();
  if (batch.table.present() && thread * kColumnsPerThread < batch.table_columns) {
    arch::prefetch_global(index_address(
        batch.table,
        share.item.request * batch.table_stride + thread * kColumnsPerThread * batch.table.stride));
  }
  const int row = thread / 2;
  const int channel = thread % 2 * kLineChannels;
  if (row < share.rows && channel < problem.head_dim) {
    arch::prefetch_global(static_cast<const std::uint16_t*>(problem.q.data) + channel +
                          share.offset(params.plan, problem.q.strides, row));
  }
}

// It has no rows if the block is not needed.
FOVEAL_DEVICE Share find_share(const Params& params) {
  const Plan& plan = params.plan;
  const int index = arch::block_index() / plan.head_sets;
  return {plan,
          params.items == nullptr ? params.regular_item(index / plan.splits, index % plan.splits)
                                  : params.items[index],
          arch::block_index() % plan.head_sets};
}

template <class S>
FOVEAL_DEVICE void attend_round(Storage<S>& storage, const Stages<S>& stages, int count,
                                Loader<S>& loader, WarpRows<S>& rows) {
  constexpr int kAhead = kSlots - 1;
  static_assert(kAhead == 2, "scales are stored one stage after their copy, and used the next");
  if (loader.has_step()) loader.look_up(stages, 0);
  int free_slot = 0;
#pragma unroll 1
  for (int stage = -kAhead; stage < count; ++stage) {
    if (stage >= 0) {
      arch::wait_for_copies<kAhead - 1>();
      arch::sync_block();
    }
    if (loader.has_step()) {
      loader.store_scales((stage + 1) & 1);
      if (stage + kAhead < count) {
        loader.copy(free_slot);
        loader.look_up(stages, std::min(stage + kAhead + 1, count - 1));
      }
    }
    arch::commit_copies();
    free_slot = free_slot + 1 == kSlots ? 0 : free_slot + 1;
    if (stage == -1) rows.load_queries();  // while the first keys are on their way
    if (stage >= 0) rows.attend(storage, free_slot, stage & 1);
  }
}

template <class S>
FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void decode_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  static_assert(sizeof(Storage<S>) <= kMostSharedBytes);
  auto& storage = arch::shared_storage<Storage<S>>();
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  Share share = find_share(params);
  if (share.rows == 0) return;

  // At a small batch the time is a chain of loads, so the length and the list are asked for first
  // and used last.
  const PagedBatch& batch = params.problem.batch;
  StoredIndex length = StoredIndex::load(batch.seq_lens, share.item.request * batch.seq_lens.stride,
                                         params.items == nullptr && batch.seq_lens.present());
  if (!batch.seq_lens.present()) length = {batch.most_keys(), 0};
  Stages<S> stages(params, share, storage);
  prefetch_inputs(params, share);
  Loader<S> loader(params, share, storage);
  WarpRows<S> rows(params, share);
  const auto take_length = [&] {
    if (params.items == nullptr) {
      share.add_length(length.clamped(batch.seq_lens.wide != nullptr, batch.most_keys()));
      params.log.record_if(length.below(batch.most_keys() + 1) < 0, params.length_fault);
    }
    length = {0, 0};  // later rounds add nothing
  };
  // What the compiler sets up for the loop then comes before the stall. That takes registers,
  // which the widest heads cannot spare.
  constexpr bool kWaitsInLoop = S::kHeadDim < 256;
  if constexpr (!kWaitsInLoop) take_length();

#pragma unroll 1
  for (int round = 0; round == 0 || stages.has_round(round); round += kRoundEntries) {
    if constexpr (kWaitsInLoop) take_length();
    const int count = stages.begin_round(round);
    if (count > 0) attend_round(storage, stages, count, loader, rows);
    arch::sync_block();
  }
  rows.store(storage.results[tile::warp_index()]);
  arch::sync_block();
  write_rows(params, share, storage);
  params.log.record_if(loader.lacked_page(), audit::Fault::block_table);
}

template <class S>
void launch_shape(const Params& params, void* stream) {
  arch::launch<decode_kernel<S>>({.blocks = params.plan.items * params.plan.head_sets.value(),
                                  .threads = kThreads,
                                  .shared_bytes = sizeof(Storage<S>),
                                  .overlap_previous = true},
                                 stream, params);
}

template <int HeadDim>
void launch_attention(const Params& params, void* stream) {
  const DType dtype = params.problem.k.rows.dtype;
  if (dtype == BFloat16::kDType) {
    launch_shape<Shape<BFloat16, HeadDim>>(params, stream);
  } else if (dtype == Half::kDType) {
    launch_shape<Shape<Half, HeadDim>>(params, stream);
  } else if (dtype == E4M3::kDType) {
    launch_shape<Shape<E4M3, HeadDim>>(params, stream);
  } else {
    launch_shape<Shape<E5M2, HeadDim>>(params, stream);
  }
}

}  // namespace foveal::gpu::paged::decode::sm80
