// Attention of each edge's queries to its one block of keys, for Hopper.
//
// Neighbouring tokens may choose quite different blocks, so the block stays in shared memory and
// the queries of its run stream past in full tiles. merge.cu joins each token's partial results.
//
//   warps 0 and 1     block loaders  K and V of each run           block_loader.cuh
//   warps 2 and 3     query loaders  alternate tiles               query_loader.cuh
//   warpgroups 1...   consumers      products, softmax, results    consumer.cuh
//
//   barrier           arrivals                 waiters          protects
//   block_ring.full   block loaders            consumers        blocks, scales, runs
//   block_ring.empty  consumer warps           block loaders
//   query_ring.full   a loader and its bytes   one warpgroup    queries, visible
//   query_ring.empty  that warpgroup's warps   that loader
#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/partials.h"
#include "kernels/paged/topk_prefill/share.cuh"
#include "kernels/paged/topk_prefill/sm90/block_loader.cuh"
#include "kernels/paged/topk_prefill/sm90/consumer.cuh"
#include "kernels/paged/topk_prefill/sm90/query_loader.cuh"
#include "kernels/paged/topk_prefill/sm90/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm90 {
namespace {

constexpr int kBlockLoaders = 2;
static_assert(kBlockLoaders + kQueryLoaders == tile::kWarpgroupWarps);

struct Params {
  arch::TensorMap q_map;
  BlockParams common;
};

template <class Shared>
FOVEAL_KERNEL(kBlockThreads, 1)
void block_kernel(const FOVEAL_GRID_CONSTANT Params given) {
  const BlockParams& params = given.common;
  auto& shared = arch::shared_storage<Shared>();
  arch::allow_next_kernel();
  if (arch::thread_index() == 0) {
    arch::prefetch_tensor_map(given.q_map);
    shared.first_run = -1;
    shared.block_ring.init(kConsumers * tile::kWarpgroupWarps, kBlockLoaders);
    shared.query_ring.init(tile::kWarpgroupWarps);
    arch::publish_barriers();
  }
  arch::sync_block();
  arch::wait_for_previous_kernel();
  Share share(params);
  share.find_first_run<kBlockThreads>(shared.first_run);
  arch::sync_block();

  const int warp = tile::warp_index();
  if (warp >= tile::kWarpgroupWarps) {
    arch::grow_registers<144>();
    Consumer<Shared>(params, shared, warp - tile::kWarpgroupWarps).run();
    return;
  }
  arch::shrink_registers<80>();
  share.start_at(shared.first_run);
  if (warp < kBlockLoaders) {
    BlockLoader<Shared>(params, shared, warp).run(share);
  } else {
    QueryLoader<Shared>(params, given.q_map, shared, share).run(warp - kBlockLoaders);
  }
}

// A box is 64 channels of one token's pack.
arch::TensorMap query_map(const PagedProblem& problem, int pack_heads) {
  const Rows& q = problem.q;
  return arch::make_tensor_map(
      {.data = q.data,
       .extents = {problem.head_dim, problem.heads, problem.batch.tokens, 1, 1},
       .stride_bytes = {q.strides.head * 2, q.strides.token * 2, 0, 0},
       .box = {64, pack_heads, 1, 1, 1}});
}

template <class Shared>
void launch_kernel(const BlockParams& params, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  const Plan& plan = params.pass.plan;
  arch::launch<block_kernel<Shared>>(
      {params.blocks.value(), kBlockThreads, sizeof(Shared), true}, stream,
      Params{query_map(plan.problem, plan.pack_heads.value()), params});
}

template <class T>
void launch_type(const BlockParams& params, int head_dim, void* stream) {
  if (head_dim == kSmallHead) return launch_kernel<Storage<T, kSmallHead>>(params, stream);
  launch_kernel<Storage<T, kLargeHead>>(params, stream);
}

}  // namespace

void launch_blocks(const BlockParams& params, int head_dim, void* stream) {
  if (params.pass.plan.problem.q.dtype == DType::float16) {
    return launch_type<Half>(params, head_dim, stream);
  }
  launch_type<BFloat16>(params, head_dim, stream);
}

}  // namespace foveal::gpu::paged::topk_prefill::sm90
