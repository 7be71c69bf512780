// The chunked delta rule for Hopper. preparation.cuh has the formulas.
//
//   warps 0 to 7    state      16 rows of S each                         scanner.cuh
//   warps 8 to 15   preparing  a chunk each: loads, the rest, stores     preparer.cuh
//
//   barrier      arrivals                     waiters              protects
//   landed       a preparer and its bytes     the same preparer    the raw tiles
//   ring.full    that preparer and v's bytes  state warps          the prepared chunk
//   ring.empty   state warps                  the next preparer    the output, and the free slot
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "core/delta_problem.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/chunked/sm90/preparer.cuh"
#include "kernels/delta/chunked/sm90/scanner.cuh"
#include "kernels/delta/chunked/sm90/storage.cuh"
#include "kernels/delta/chunked/walk.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

template <class Shared>
FOVEAL_DEVICE void set_up(const DeltaProblem& problem, Shared& shared, const Item& item) {
  const int thread = arch::thread_index();
  if (thread == kThreads - 1) {
    shared.ring.init(item.state_warpgroups() * tile::kWarpgroupWarps);
    for (arch::Barrier& landed : shared.landed) arch::init_barrier(landed, 1);
    arch::publish_barriers();
  }
  store_gate_bias(problem, shared, item);
  arch::sync_block();
}

template <class Shared>
FOVEAL_KERNEL(kThreads, 1)
void chunked_kernel(const FOVEAL_GRID_CONSTANT MappedParams params) {
  constexpr int kStateRegisters = Shared::kPerChannel ? 152 : 160;  // the preparers get the rest

  auto& shared = arch::shared_storage<Shared>();
  arch::allow_next_kernel();
  const Item item(params);
  set_up(params.problem, shared, item);

  const int warp = tile::warp_index();
  if (warp < kStateWarps) {
    arch::grow_registers<kStateRegisters>();
    clear_unowned_output(params.problem, item);
    if (warp / tile::kWarpgroupWarps < item.state_warpgroups())
      Walk<Shared, Scanner<Shared>>(params, item, warp, {shared, item, warp}).run();
  } else {
    arch::shrink_registers<256 - kStateRegisters>();
    Preparer<Shared>(params, shared, item).run(warp - kStateWarps);
  }
}

template <bool PerChannel>
void launch_mapped(const MappedParams& params, void* stream) {
  with_storage<Storage, PerChannel>(params.problem, [&]<class Shared>(Shared* /*instance*/) {
    static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
    arch::launch<chunked_kernel<Shared>>(launch_shape(params, kThreads, sizeof(Shared)), stream,
                                         params);
  });
}

}  // namespace foveal::gpu::delta::chunked::sm90
