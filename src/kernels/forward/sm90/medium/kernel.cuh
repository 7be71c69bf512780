// Attention on Hopper for items with few tiles, where the dense kernel's lockstep would waste much:
// rows go to warpgroups 64 at a time, each skips the keys that it does not see, and several items
// can be under way in one block.
//
//   warp 0            planner    draws work items and loads their Q      planner.cuh
//   warp 1            loader     loads K, the bias and V                 loader.cuh
//   warps 2 and 3     senders    store the output                        sender.cuh
//   warp 3            first audits offsets and lengths                   audit/sequences.cuh
//   warpgroups 1...   consumers  products and softmax                    consumer.cuh
//
//   barrier            arrivals                         waiters           protects
//   work_ring.full     planner                          the other warps   work[slot], seats[slot]
//   work_ring.empty    loader, senders, consumer warps  planner
//   row_ring.full      planner and its bytes            one warpgroup     Q in rows[slot]
//   staged             that warpgroup's warps           a sender          the output there
//   row_ring.empty     that sender                      planner
//   kv_ring.full       loader and its bytes             consumers         a stage and its note
//   kv_ring.empty      consumer warps                   loader
//   value_ring         the same for a stage's V, in an instance that keeps it apart
//   holed_tile_landed  loader and its bytes             loader            a V tile to be cleared
//   work_wanted        loader                           planner           the time to draw a ticket
//   cluster's          consumer warps                   the same          the stages, for a merge
//   delivered          a warp, and other blocks' bytes  that warp         what they sent there
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/cluster.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/forward/sm90/dense/warp_rows.cuh"
#include "kernels/forward/sm90/medium/consumer.cuh"
#include "kernels/forward/sm90/medium/loader.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/planner.cuh"
#include "kernels/forward/sm90/medium/sender.cuh"
#include "kernels/forward/sm90/medium/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

// A lane for each slot.
template <class Shared>
FOVEAL_DEVICE void init_barriers(Shared& shared) {
  const int slot = tile::lane_index();
  const auto init = [&]<int Slots>(tile::Ring<Slots>& ring, int readers) {
    static_assert(Slots <= tile::kWarpThreads);
    if (slot >= Slots) return;
    arch::init_barrier(ring.full[slot], 1);
    arch::init_barrier(ring.empty[slot], readers);
  };
  init(shared.work_ring, Shared::kConsumerWarps + 1 + kSenders);
  init(shared.row_ring, 1);
  init(shared.kv_ring, Shared::kConsumerWarps);
  if (Shared::kValuesApart) init(shared.value_ring, Shared::kConsumerWarps);
  if (slot < Shared::kQuerySlots) arch::init_barrier(shared.staged[slot], tile::kWarpgroupWarps);
  if (slot < Shared::kConsumerWarps) arch::init_barrier(shared.delivered[slot], 1);
  if (slot < 2) arch::init_barrier(slot == 0 ? shared.holed_tile_landed : shared.work_wanted, 1);
  arch::publish_barriers();
}

template <class Shared>
FOVEAL_DEVICE void prefetch_maps(const Params& params) {
  for (const auto* map : {&params.k_map, &params.q_map, &params.v_map})
    arch::prefetch_tensor_map(*map);
  if (Shared::kBiased) arch::prefetch_tensor_map(params.bias_map);
  if (params.staged_output) arch::prefetch_tensor_map(params.out_map);
}

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, 1)
void medium_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  constexpr int kProducerRegisters = Shared::kWarpgroups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters[] = {232, 160, 112};

  auto& shared = arch::shared_storage<Shared>();
  const int warp = tile::warp_index();
  arch::allow_next_kernel();
  // Each role meets the others once, when the barriers are ready. The planner has its first item by
  // then.
  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<kProducerRegisters>();
    if (warp == 0) return Planner<Shared>(params, shared).run();
    if (warp == 1 && arch::elect_one()) prefetch_maps<Shared>(params);
    if (warp == 2) init_barriers(shared);
    arch::sync_block();
    if (warp == 1) Loader<Shared>(params, shared).run();
    if (warp == 3) audit::check(params.audited, audit::Team::across_blocks());
    if (warp >= 2 && params.plan.splits == 1) run_sender(params, shared, warp - 2);
  } else {
    const int row = arch::thread_index() - tile::kWarpgroupThreads;
    if (row < Shared::kRows) shared.row_places[row] = dense::place_of_row(params.plan, row);
    if (Shared::kDropout && row == Shared::kRows)
      shared.dropout_keys = params.problem.dropout.seed().keys();
    arch::sync_block();
    arch::grow_registers<kConsumerRegisters[Shared::kWarpgroups - 2]>();
    Consumer<Shared>(params, shared, warp - tile::kWarpgroupWarps).run();
  }
}

template <int ConfigIdx>
void launch_instance(const Params& params, void* stream) {
  const auto launch_as = [&]<class T>(T) {
    using Shared = Storage<T, ConfigIdx>;
    static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
    const bool follows =
        params.tickets_drawn != nullptr || params.mask_summary.seen.words != nullptr;
    const arch::LaunchShape shape{.blocks = params.plan.blocks,
                                  .threads = Shared::kThreads,
                                  .shared_bytes = sizeof(Shared),
                                  .overlap_previous = follows};
    if (params.plan.splits == 1) return arch::launch<medium_kernel<Shared>>(shape, stream, params);
    arch::launch_clusters<medium_kernel<Shared>>(shape, params.plan.splits, stream, params);
  };
  params.problem.q.dtype == DType::float16 ? launch_as(Half{}) : launch_as(BFloat16{});
}

}  // namespace foveal::gpu::medium
