// The backward pass in five products. A block owns 128 keys and keeps d_k and d_v in registers,
// while queries stream past. Each step's d_q is added to fp32 sums in global memory, unless the
// block takes all of a short sequence's keys itself, as a chain of items.
//
//   warp 0              loader     loads keys and steps                    one_pass_loader.cuh
//   warps 1 and 2       senders    add a warpgroup's staged d_q to the sums
//   warp 3              planner    draws work                              one_pass_planner.cuh
//   warpgroups 1 and 2  consumers  64 keys each, and half of d_q           turn_schedule.cuh
//
//   barrier             arrivals                      waiters    protects
//   plans.full          planner                       loader     items
//   plans.empty         loader                        planner
//   own_ring.full       loader and its bytes          consumers  own, items
//   own_ring.empty      consumer warps                loader
//   ring.full           loader, twice, and its bytes  consumers  slots, notes, errands
//   ring.empty          consumer warps                loader
//   landed              loader and its bytes          loader     a tile that must be scrubbed
//   staged_rings.full   a warpgroup's warps           a sender   staged, staged_errands
//   staged_rings.empty  a sender                      its warpgroup
//   turns               the other warpgroup           consumers  d_scores
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/one_pass_loader.cuh"
#include "kernels/backward/sm90/one_pass_planner.cuh"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/query_share.cuh"
#include "kernels/backward/sm90/results.cuh"
#include "kernels/backward/sm90/turn_schedule.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kOnePassThreads = (1 + kItemTiles) * tile::kWarpgroupThreads;

template <class Shared>
FOVEAL_DEVICE void consume_items(const OnePassParams& params, Shared& shared, int consumer_warp) {
  QueryShare<Shared> d_q(params, shared, consumer_warp);
  TurnSchedule<Shared> schedule(params, shared, d_q);
  tile::RingCursor<Shared::kItems> items;
  for (tile::RingCursor<Shared::kOwnSlots> own_at;; own_at.take()) {
    shared.own_ring.wait_full(own_at);
    const KeyItem& item = shared.items[items.take().slot];
    const int steps = tile::uniform(item.steps);
    if (steps < 0) break;
    if (steps > 0) {
      d_q.start_item(item);
      schedule.take(item, own_at);
      continue;
    }
    const Source place = item.place;
    const Span owned = item.tiles[d_q.warpgroup()].rows.owned;
    shared.own_ring.release(own_at);
    store_zeros(params.gradients.k, params.problem.head_dim, place, owned);
    store_zeros(params.gradients.v, params.problem.value_dim, place, owned);
  }
  d_q.dismiss_sender();
}

template <class Shared>
FOVEAL_KERNEL(kOnePassThreads, 1)
void one_pass_kernel(const FOVEAL_GRID_CONSTANT OnePassParams params) {
  auto& shared = arch::shared_storage<Shared>();
  if (arch::thread_index() == 0) {
    shared.plans.init(1);
    shared.own_ring.init(Shared::kConsumerWarps);
    shared.ring.init(Shared::kConsumerWarps, 2);
    for (auto& ring : shared.staged_rings) ring.init(1, tile::kWarpgroupWarps);
    arch::init_barrier(shared.landed, 1);
    arch::publish_barriers();
  }
  arch::sync_block();

  constexpr int kRegisters = 504;  // of three threads, one from each warpgroup
  constexpr int kConsumerRegisters = Shared::kNarrow ? 224 : 232;
  const int warp = tile::warp_index();
  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<kRegisters - 2 * kConsumerRegisters>();
    if (warp == 0) {
      OnePassLoader<Shared>(params, shared).run();
    } else if (warp > kItemTiles) {
      OnePassPlanner<Shared>(params, shared).run();
    } else if (arch::elect_one()) {
      send_sums(shared, warp - 1);
    }
  } else {
    arch::grow_registers<kConsumerRegisters>();
    consume_items(params, shared, warp - tile::kWarpgroupWarps);
  }
}

template <class Shared>
void launch_one_pass_kernel(const OnePassParams& params, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  arch::launch<one_pass_kernel<Shared>>({.blocks = params.blocks,
                                         .threads = kOnePassThreads,
                                         .shared_bytes = sizeof(Shared),
                                         .overlap_previous = true},
                                        stream, params);
}

template <int HeadDim, bool General>
void launch_one_pass(const OnePassParams& params, void* stream) {
  params.problem.q.dtype == DType::bfloat16
      ? launch_one_pass_kernel<OnePassStorage<BFloat16, HeadDim, General>>(params, stream)
      : launch_one_pass_kernel<OnePassStorage<Half, HeadDim, General>>(params, stream);
}

}  // namespace foveal::gpu::backward::sm90
