// Block-sparse attention for Hopper, for tiles of 64 rows that each have their own list of keys.
// Short rows of blocks share a tile, and the union of their lists: see layout.h.
//
// Such a tile is bound by L2, so the kernel moves as few bytes as it can: padding is not loaded,
// and keys that several of a block's three tiles chose are loaded once. steps.cu makes the plan.
//
//   warp 0            scheduler  draws work items                          scheduler.cuh
//   warps 1 and 2     loaders    K with notes for its readers, and V       loader.cuh
//   warpgroups 1...   consumers  a tile each: products, softmax, output    consumer.cuh
//
//   barrier          arrivals                  waiters             protects
//   work_ring.full   scheduler                 loaders, consumers  work[slot]
//   work_ring.empty  loaders, consumer warps   scheduler
//   kv_ring.full     loaders and their bytes   the step's readers  slots, steps, choices
//   kv_ring.empty    the readers' warps, and   loaders
//                    K's loader for the rest
//   mail.posted      K's loader                one warpgroup       mail.note
#pragma once

#include <type_traits>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/half.h"
#include "kernels/common/audit/blocks.cuh"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/forward/sm90/block_sparse/consumer.cuh"
#include "kernels/forward/sm90/block_sparse/loader.cuh"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/scheduler.cuh"
#include "kernels/forward/sm90/block_sparse/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, 1)
void attention_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Shared>();
  const int thread = arch::thread_index();
  if (thread < kItemTiles * Shared::kNotes) {
    arch::init_barrier(shared.queues[thread / Shared::kNotes][thread % Shared::kNotes].posted, 1);
    if (thread == 0) {
      shared.work_ring.init(Shared::kConsumerWarps + Shared::kLoaderWarps);
      shared.kv_ring.init(Shared::kConsumerWarps, Shared::kLoaderWarps);
    }
    arch::publish_barriers();
  }
  arch::sync_block();
  arch::allow_next_kernel();

  const int warp = tile::warp_index();
  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<32>();
    if (warp == 0) run_scheduler(params, shared);
    if (warp == 1) Loader<Shared, true>(params, shared).run();
    if (warp == 2) Loader<Shared, false>(params, shared).run();
    if (warp == 3 && params.pattern_log.present()) {
      audit::check(params.audited, audit::Team::across_blocks());
      audit::check_pattern(params.layout.problem, params.pattern_log, audit::Team::across_blocks());
    }
  } else {
    arch::grow_registers<160>();
    Consumer<Shared>(params, shared, warp - tile::kWarpgroupWarps).run();
  }
}

template <class Shared>
void launch_kernel(const Params& params, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  arch::launch<attention_kernel<Shared>>({.blocks = params.blocks,
                                          .threads = Shared::kThreads,
                                          .shared_bytes = sizeof(Shared),
                                          .overlap_previous = true},
                                         stream, params);
}

template <int HeadDim, bool Fp8>
void launch_instance(const Params& params, void* stream) {
  using First = std::conditional_t<Fp8, E4M3, BFloat16>;
  using Second = std::conditional_t<Fp8, E5M2, Half>;
  params.layout.problem.q.dtype == First::kDType
      ? launch_kernel<Storage<First, HeadDim>>(params, stream)
      : launch_kernel<Storage<Second, HeadDim>>(params, stream);
}

}  // namespace foveal::gpu::block_sparse
