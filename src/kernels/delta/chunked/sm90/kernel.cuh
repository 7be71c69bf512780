// The chunked delta rule for Hopper. preparation.cuh has the formulas.
//
//   warps 0 to 7    state      16 rows of S each                         walk.cuh
//   warps 8 to 15   preparing  a chunk each: loads, the rest, stores     preparer.cuh
//
//   barrier      arrivals                     waiters              protects
//   landed       a preparer and its bytes     the same preparer    the raw tiles
//   started      a preparer, once              a later one          nothing; see storage.cuh
//   ring.full    that preparer and v's bytes  state warps          the prepared chunk
//   ring.empty   state warps                  the next preparer    the output, and the free slot
#pragma once

#include <algorithm>

#include "arch/launch.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm90/few_tokens.cuh"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/chunked/sm90/preparer.cuh"
#include "kernels/delta/chunked/sm90/storage.cuh"
#include "kernels/delta/chunked/sm90/unit.cuh"
#include "kernels/delta/chunked/walk.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

template <class Shared, bool Reverse>
FOVEAL_DEVICE void set_up(const Params& params, Shared& shared, const Item<Reverse>& item) {
  const int thread = arch::thread_index();
  if (thread == Shared::kThreads - 1) {
    shared.ring.init(ceil_div(item.rows(), int{tile::kWarpgroupRows}) * tile::kWarpgroupWarps);
    for (arch::Barrier& landed : shared.landed) arch::init_barrier(landed, 1);
    for (arch::Barrier& started : shared.started) arch::init_barrier(started, 1);
    arch::publish_barriers();
  }
  set_up_preparation(params, shared, item);
  if (has_empty_panel<Shared>(params.problem) && thread < 2 * kChunkTokens * tile::kPanelChunks) {
    for (auto& tiles : shared.tiles)
      arch::store_shared(tiles.readers.panel_row(Shared::kKeyDim / kPanelColumns - 1, 0) + thread,
                         {});
    arch::fence_async_proxy();
  }
  arch::sync_block();
}

template <class Shared, bool Reverse>
FOVEAL_KERNEL(Shared::kThreads, 1)
void chunked_kernel(const FOVEAL_GRID_CONSTANT MappedParams params) {
  constexpr bool kPaired = Shared::kKeyDim <= kMostPairedKeys;
  constexpr int kWalkRegisters = kPaired ? 160 : 208;
  constexpr int kWidestMapRegisters = Shared::kPerChannel || Reverse ? 184 : 192;
  constexpr int kMapRegisters =
      Shared::kKeyDim == kMostPairedKeys ? kWidestMapRegisters : kWalkRegisters;
  constexpr int kPairRegisters = kPaired ? 256 : 296;  // of a state thread and a preparing one
  using WalkUnit = Unit<Shared, kPaired ? Shared::kKeyDim : 64>;
  using MapUnit = Unit<Shared, 64>;

  auto& shared = arch::shared_storage<Shared>();
  if (arch::thread_index() == Shared::kThreads - 1) {
    for (const auto* map : {&params.k_map, &params.q_map, &params.v_map, &params.out_map})
      arch::prefetch_tensor_map(*map);
    if (Shared::kPerChannel) arch::prefetch_tensor_map(params.gate_map);
  }
  const Task task = take_task(params);
  if constexpr (kPaired && !Reverse) {
    static_assert(Shared::kThreads == kFewTokensGroups * FewTokensShape::kThreads);
    if (has_few_tokens(params, task)) return step_through_tokens(params, task);
  }
  const Item<Reverse> item(params, task);
  if (item.idle()) return end_after_previous_kernel();
  set_up(params, shared, item);

  const int warp = tile::warp_index();
  const bool has_rows = warp / tile::kWarpgroupWarps * tile::kWarpgroupRows < item.rows();
  if (warp < kStateWarps && !item.maps) {
    arch::grow_registers<kWalkRegisters>();
    if (has_rows) Walk<Shared, WalkUnit, Reverse>(params, shared, item, warp).run();
  } else if (warp < kStateWarps) {
    arch::grow_registers<kMapRegisters>();
    if (has_rows)
      Walk<Shared, MapUnit, Reverse>(params, shared, item, warp).template map<kPaired ? 2 : 1>();
  } else if (!item.maps) {
    arch::shrink_registers<kPairRegisters - kWalkRegisters>();
    // The last warps have the longest wait for their first chunk.
    clear_unowned_output(params, item, Shared::kThreads - 1 - arch::thread_index());
    Preparer<Shared, Reverse ? Use::reverse : Use::forward>(params, shared)
        .run(warp - kStateWarps, true);
  } else {
    arch::shrink_registers<kPairRegisters - kMapRegisters>();
    Preparer<Shared, Reverse ? Use::reverse : Use::map>(params, shared)
        .run(warp - kStateWarps, false);
  }
}

template <bool PerChannel, bool Reverse>
void launch_mapped(const MappedParams& params, void* stream) {
  with_storage<Storage, PerChannel>(params.problem, [&]<class Shared>(Shared* /*instance*/) {
    static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
    arch::launch<chunked_kernel<Shared, Reverse>>(
        launch_shape(params, Shared::kThreads, sizeof(Shared)), stream, params);
  });
}

}  // namespace foveal::gpu::delta::chunked::sm90
