// Dense attention for Hopper: O = softmax(scale * Q K^T) V, by persistent blocks.
//
//   warp 0            planner    draws work items and loads their Q        planner.cuh
//   warp 1            loader     loads K and V, with a note for each tile  loader.cuh
//   warps 1 and 2     the same for a paged cache, K and V apart            page_loader.cuh
//   warp 1            the same for unions of lists                         union_loader.cuh
//   warp 3            audits offsets and lengths                           audit/sequences.cuh
//   warpgroups 1...   consumers  64 rows each: products, softmax, output   consumer.cuh
//
//   barrier            arrivals                    waiters            protects
//   work_ring.full     planner                     loader, consumers  work[slot]
//   work_ring.empty    loader, consumer warps      planner
//   q_ring.full        planner and its bytes       consumers          q
//   q_ring.empty       consumer warps              planner
//   kv_ring.full       loader and its bytes        consumers          slots[slot] and its note
//   kv_ring.empty      consumer warps              loader
//   holed_tile_landed  loader and its bytes        loader             a V tile that needs clearing
//   work_wanted        loader                      planner            the time to draw a ticket
//   named, first       the warpgroup before        a warpgroup        its turn on the tensor cores
//   named, the rest    a warpgroup                 the same           its staging tile
#pragma once

#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/common/audit/blocks.cuh"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/forward/sm90/dense/consumer.cuh"
#include "kernels/forward/sm90/dense/loader.cuh"
#include "kernels/forward/sm90/dense/page_loader.cuh"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/planner.cuh"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/dense/union_loader.cuh"
#include "kernels/forward/sm90/dense/warp_rows.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
FOVEAL_DEVICE void init_barriers(Shared& shared, int loader_warps) {
  shared.work_ring.init(Shared::kConsumerWarps + loader_warps);
  shared.q_ring.init(Shared::kConsumerWarps);
  shared.kv_ring.init(Shared::kConsumerWarps);
  arch::init_barrier(shared.holed_tile_landed, 1);
  arch::init_barrier(shared.work_wanted, 1);
  arch::publish_barriers();
}

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, 1)
void attention_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  constexpr int kProducerRegisters = Shared::kWarpgroups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = Shared::kWarpgroups == 2 ? 232 : 160;
  constexpr bool kReadsPages = reads_pages(Shared::kConfig) && !Shared::kUnions;

  auto& shared = arch::shared_storage<Shared>();
  const int warp = tile::warp_index();
  const bool paged = kReadsPages && params.pages.present();
  if (warp == 0 && arch::elect_one()) init_barriers(shared, paged ? 2 : 1);
  if (warp == 1 && arch::elect_one()) {
    arch::prefetch_tensor_map(params.q_map);
    arch::prefetch_tensor_map(params.k_map);
    if (!Shared::kFp8) arch::prefetch_tensor_map(params.v_map);
    if (params.staged_output) arch::prefetch_tensor_map(params.out_map);
  }
  if (const int row = arch::thread_index() - tile::kWarpgroupThreads;
      row >= 0 && row < Shared::kWarpgroups * tile::kWarpgroupRows) {
    shared.row_places[row] = place_of_row(params.plan, row);
  }
  arch::sync_block();
  arch::allow_next_kernel();

  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<kProducerRegisters>();
    if (warp == 0) run_planner(params, shared);
    using OneLoader = std::conditional_t<Shared::kUnions, UnionLoader<Shared>, Loader<Shared>>;
    if (warp == 1 && !paged) OneLoader(params, shared).run();
    if constexpr (!Shared::kUnions) {
      if (warp == 3) audit::check(params.audited, audit::Team::across_blocks());
      if (warp == 3 && params.pattern_log.present())
        audit::check_pattern(params.problem, params.pattern_log, audit::Team::across_blocks());
    }
    if constexpr (kReadsPages) {
      if (paged && (warp == 1 || warp == 2)) PageLoader<Shared>(params, shared, warp == 1).run();
    }
  } else {
    arch::grow_registers<kConsumerRegisters>();
    Consumer<Shared>(params, shared, warp - tile::kWarpgroupWarps).run();
  }
}

}  // namespace foveal::gpu::dense
