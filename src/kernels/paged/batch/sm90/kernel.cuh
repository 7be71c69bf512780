// Attention of a whole batch over a paged cache, by persistent blocks. Each block first works out
// the same jobs (jobs.cuh) and schedule (schedule.cuh), and then its warps part:
//
//   warp 0            planner    turns tickets into items                  planner.cuh
//   warp 1            scout      prefetches their queries and entries      scout.cuh
//   from warp 7 down  loaders    some keys of each tile                    loader.cuh
//   warps 4 to 7      wideners   instead, while warps 2 and 3 load FP8     widener.cuh
//   warpgroups 2, 3   consumers  64 rows each: products, softmax, results  consumer.cuh
//
//   barrier           arrivals                  waiters      protects
//   work_ring.full    planner                   all others   work[slot]
//   work_ring.empty   all others                planner
//   stage_ring.full   loaders and their copies  wideners     stages[slot] and its note
//   stage_ring.empty  wideners                  loaders
//   kv_ring.full      loaders or wideners       consumers    slots[slot] and its note
//   kv_ring.empty     consumer warps            the same
//   nearly_loaded     the first loader          planner      the time to draw a ticket
//   named             the other warpgroup       a warpgroup  its turn
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/paged/batch/sm90/consumer.cuh"
#include "kernels/paged/batch/sm90/loader.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/planner.cuh"
#include "kernels/paged/batch/sm90/scout.cuh"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "kernels/paged/batch/sm90/widener.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

// They are many, and each takes a while, so every warp has a share.
template <class Shared>
FOVEAL_DEVICE void init_barriers(Shared& shared, int warp) {
  constexpr int kWarps = kThreads / tile::kWarpThreads;
  constexpr int kWriters = Shared::kFp8 ? kWideners : Shared::kLoaders;
  constexpr int kFollowers = 1 + Shared::kLoaders + (Shared::kFp8 ? kWideners : 0) + kConsumerWarps;
  const auto init = [](auto& ring, int slot, int readers, int writers) {
    arch::init_barrier(ring.full[slot], writers);
    arch::init_barrier(ring.empty[slot], readers);
  };
  if (arch::elect_one()) {
#pragma unroll
    for (int first = 0; first < kWorkSlots; first += kWarps) {
      init(shared.work_ring, first + warp, kFollowers, 1);
      arch::init_barrier(shared.nearly_loaded[first + warp], 1);
    }
    const int slot = kWarps - 1 - warp;
    if (slot < Shared::kSlots) init(shared.kv_ring, slot, kConsumerWarps, kWriters);
    if (Shared::kFp8 && slot < Shared::kStages)
      init(shared.stage_ring, slot, kWideners, Shared::kLoaders);
    arch::publish_barriers();
  }
  arch::sync_warp();
}

// Most batches share nothing, so one warp plans for that while the others wait for the matches.
template <class Shared>
FOVEAL_DEVICE void plan_batch(const Params& params, Shared& shared) {
  static_assert(kThreads >= kMostRequests);
  constexpr int kScouts = 2 * tile::kWarpThreads;
  const PagedBatch& batch = params.problem.batch;
  const int thread = arch::thread_index();
  const int warp = tile::warp_index();
  auto& [groups, scheduler] = shared.planning;
  if (thread < batch.requests) {
    // `request` waits for the offsets before it asks for the length.
    if (batch.seq_lens.present())
      arch::prefetch_global(index_address(batch.seq_lens, thread * batch.seq_lens.stride));
    const Job job{batch.request(thread), 0, -1, 1};
    shared.jobs.all[thread] = job;
    scheduler.measure(params, job, shared.schedule.places[thread]);
  }
  if (thread >= kThreads - kScouts) {
    prefetch_batch(params, arch::block_index() * kScouts + thread - (kThreads - kScouts));
    shared.jobs.count = batch.requests;
    shared.has_matches = false;
  }

#pragma unroll 1
  for (bool grouped = false;; grouped = true) {
    arch::sync_block();
    if (warp == 0) {
      scheduler.plan(params, shared.jobs, shared.schedule);
    } else if (!grouped) {
      arch::wait_for_previous_kernel();
#pragma unroll 1
      for (int index = thread - tile::kWarpThreads;
           params.matches != nullptr && index < batch.requests;
           index += kThreads - tile::kWarpThreads) {
        groups.matches[index] = params.matches[index];
        if (groups.matches[index].group >= 0) shared.has_matches = true;
      }
    }
    arch::fence_async_proxy();  // tiles will land where the planning was
    arch::sync_block();
    if (grouped || !shared.has_matches) [[likely]] {
      return;
    }
    groups.form_groups(params, shared.jobs);
#pragma unroll 1
    for (int job = thread; job < shared.jobs.count; job += kThreads)
      scheduler.measure(params, shared.jobs.all[job], shared.schedule.places[job]);
  }
}

template <class Shared>
FOVEAL_KERNEL(kThreads, 1)
void batch_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  constexpr int kFirstLoader = Shared::kFp8 ? 2 : kProducerWarps - Shared::kLoaders;
  auto& shared = arch::shared_storage<Shared>();
  const int warp = tile::warp_index();
  if (warp == kProducerWarps && params.box_keys > 0 && arch::elect_one()) {
    arch::prefetch_tensor_map(params.maps[0]);
    arch::prefetch_tensor_map(params.maps[1]);
  }
  init_barriers(shared, warp);
  // The matching kernel lets this one start only when the inputs are ready.
  if (params.tickets_drawn == nullptr) arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  plan_batch(params, shared);

  if (warp < kProducerWarps) {
    arch::shrink_registers<32>();
    if (warp == 0) {
      Planner<Shared>(params, shared).run();
    } else if (warp >= kFirstLoader && warp < kFirstLoader + Shared::kLoaders) {
      Loader<Shared>(params, shared, warp - kFirstLoader).run();
    } else if (warp == 1) {
      run_scout(params, shared);
    } else if constexpr (Shared::kFp8) {
      const int widener = warp - (kProducerWarps - kWideners);
      if (widener < 0) return;
      if (params.problem.k.rows.dtype == E4M3::kDType) {
        run_widener<E4M3>(params, shared, widener);
      } else {
        run_widener<E5M2>(params, shared, widener);
      }
    }
  } else {
    arch::grow_registers<224>();
    Consumer<Shared>(params, shared, warp - kProducerWarps).run();
  }
}

template <class Shared>
void launch_kernel(const Params& params, int blocks, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  arch::launch<batch_kernel<Shared>>({.blocks = blocks,
                                      .threads = kThreads,
                                      .shared_bytes = sizeof(Shared),
                                      .overlap_previous = true},
                                     stream, params);
}

template <int HeadDim>
void launch_attention(const Params& params, int blocks, void* stream) {
  const DType dtype = params.problem.k.rows.dtype;
  if (dtype == BFloat16::kDType) {
    launch_kernel<Storage<BFloat16, HeadDim, false>>(params, blocks, stream);
  } else if (dtype == Half::kDType) {
    launch_kernel<Storage<Half, HeadDim, false>>(params, blocks, stream);
  } else {
    launch_kernel<Storage<Half, HeadDim, true>>(params, blocks, stream);
  }
}

}  // namespace foveal::gpu::paged::batch
