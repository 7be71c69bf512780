// The chunked delta rule for every GPU. preparation.cuh has the formulas.
//
//   warps 0 to 7    state      16 rows of S each, with their values and output   walk.cuh
//   warps 8 to 12   preparing  a chunk each                                      preparer.cuh
//
//   barrier      arrivals              waiters               protects
//   ring.full    the slot's preparer   state warps           the prepared chunk
//   ring.empty   state warps           the slot's preparer   the free slot
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm80/preparer.cuh"
#include "kernels/delta/chunked/sm80/storage.cuh"
#include "kernels/delta/chunked/sm80/unit.cuh"
#include "kernels/delta/chunked/walk.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

template <class Shared, bool Reverse>
FOVEAL_KERNEL(Shared::kThreads, 1)
void chunked_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Shared>();
  const Item<Reverse> item(params, take_task(params));
  if (item.idle()) return end_after_previous_kernel();
  const int state_warps = ceil_div(item.rows(), int{tile::kWarpRows});
  if (arch::thread_index() == Shared::kThreads - 1) {
    shared.ring.init(state_warps);
    arch::publish_barriers();
  }
  set_up_preparation(params, shared, item);
  arch::sync_block();

  const int warp = tile::warp_index();
  if (warp >= kStateWarps) {
    if constexpr (!Reverse) {
      if (item.maps) return Preparer<Shared, Use::map>(params, shared).run(warp - kStateWarps);
    }
    return Preparer<Shared, Reverse ? Use::reverse : Use::forward>(params, shared)
        .run(warp - kStateWarps);
  }
  if (!item.maps) clear_unowned_output(params, item, arch::thread_index());
  if (warp >= state_warps) return;
  Walk<Shared, Unit<Shared, Reverse>, Reverse> walk(params, shared, item, warp);
  item.maps ? walk.template map<1>() : walk.run();
}

template <bool PerChannel, bool Reverse>
void launch_pass(const Params& params, void* stream) {
  with_storage<Storage, PerChannel>(params.problem, [&]<class Shared>(Shared* /*instance*/) {
    static_assert(sizeof(Shared) <= 99 * 1024, "more shared memory than every GPU has");
    arch::launch<chunked_kernel<Shared, Reverse>>(
        launch_shape(params, Shared::kThreads, sizeof(Shared)), stream, params);
  });
}

}  // namespace foveal::gpu::delta::chunked::sm80
