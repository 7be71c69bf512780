// The indexer's scores: for each row and block, the largest product of its query with a visible
// key.
//
// One kernel serves prefill, where a page is shared by up to 192 rows and the tensor cores are the
// limit, and decode, where even a nearly empty tile keeps up with memory.
//
//   warp 0            planner    cuts this block's share of the work into portions   planner.cuh
//   warp 1            loader     pages of keys, with notes                         loader.cuh
//   warps 2 and 3     wideners   turn the pages of an FP8 cache into 16 bits       fp8_keys.cuh
//   warp 3            audits the indices                                           audit/paged.cuh
//   warpgroups 1...   consumers  products, maxima, and lists or stored scores      consumer.cuh
//
//   barrier           arrivals                 waiters            protects
//   portion_ring.full   planner                  loader, consumers  portions[slot]
//   portion_ring.empty  loader, consumer warps   planner
//   page_ring.full    loader and its bytes     consumers, loader  pages[slot], notes[slot]
//   fp8_landed        for FP8, the loader      wideners           they then arrive at `full`
//   page_ring.empty   consumer warps           loader
#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/sm90/key_map.h"
#include "kernels/indexer/early_page.cuh"
#include "kernels/indexer/params.h"
#include "kernels/indexer/planner.cuh"
#include "kernels/indexer/sm90/consumer.cuh"
#include "kernels/indexer/sm90/loader.cuh"
#include "kernels/indexer/sm90/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::sm90 {
namespace {

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, 1)
void score_kernel(const FOVEAL_GRID_CONSTANT MappedParams params) {
  auto& shared = arch::shared_storage<Shared>();
  arch::allow_next_kernel();
  const int warp = tile::warp_index();
  // The last warp is the least likely to have requests to weigh.
  const int last_warp = score_threads(params.warpgroups) / tile::kWarpThreads - 1;
  const bool fp8 = is_fp8(params.selection.problem.keys.dtype);
  if (warp == last_warp && arch::elect_one()) {
    arch::prefetch_tensor_map(params.key_map);
    const int consumer_warps = params.warpgroups * tile::kWarpgroupWarps;
    shared.portion_ring.init(consumer_warps + 1 + (fp8 ? kWideners : 0));
    shared.page_ring.init(consumer_warps, fp8 ? kWideners : 1);
    for (int slot = 0; fp8 && slot < Shared::kSlots; ++slot)
      arch::init_barrier(shared.fp8_landed[slot], 1);
    arch::publish_barriers();
  }
  if (warp == 2) prefetch_table(params);
  const int early_page = find_early_page(params, warp - tile::kWarpgroupWarps, kPrefetchedPages);
  weigh_requests(params, shared.costs);
  arch::sync_block();
  prefetch_page<Shared::kHeadDim>(params.selection.problem, early_page);

  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<Shared::kProducerRegisters>();
    if (warp == 0) Planner<Shared>(params, shared).run();
    if (warp == 1 && !fp8) Loader<Shared, false>(params, shared).run();
    if (warp == 1 && fp8) Loader<Shared, true>(params, shared).run();
    if (warp > 1 && fp8) widen_pages(params.selection, shared, warp - 2);
    if (warp == 3)
      audit::check(params.selection.problem, params.selection.log, audit::Team::across_blocks());
  } else {
    arch::grow_registers<Shared::kConsumerRegisters>();
    Consumer<Shared>(params, shared, warp - tile::kWarpgroupWarps).run();
  }
}

template <class Shared>
void launch_instance(const MappedParams& params, int thread_blocks, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  arch::launch<score_kernel<Shared>>({.blocks = thread_blocks,
                                      .threads = score_threads(params.warpgroups),
                                      .shared_bytes = sizeof(Shared)},
                                     stream, params);
}

template <class T>
void launch_typed(const MappedParams& params, int thread_blocks, void* stream) {
  if (params.selection.problem.head_dim <= kNarrowHead) {
    launch_instance<Storage<T, kNarrowHead>>(params, thread_blocks, stream);
  } else {
    launch_instance<Storage<T, kWideHead>>(params, thread_blocks, stream);
  }
}

}  // namespace

void launch_score(const ScoreParams& params, int thread_blocks, void* stream) {
  const SelectProblem& problem = params.selection.problem;
  const RowsShape cache{problem.batch.pages, kListBlockKeys, 1, problem.head_dim};
  const MappedParams mapped{{key_map(problem.keys, cache, box_keys(params.warpgroups))}, params};
  if (problem.q.dtype == DType::float16) {
    launch_typed<Half>(mapped, thread_blocks, stream);
  } else {
    launch_typed<BFloat16>(mapped, thread_blocks, stream);
  }
}

}  // namespace foveal::gpu::indexer::sm90
