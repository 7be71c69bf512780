// Latent attention for tiles of 64 rows on a 16-bit cache. The warpgroups have one job each, and
// meet only in rings. params.h says how the work is shared out.
#include "arch/launch.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/thread.cuh"
#include "core/half.h"
#include "kernels/latent/params.h"
#include "kernels/latent/sm90/loader.cuh"
#include "kernels/latent/sm90/scorer.cuh"
#include "kernels/latent/sm90/storage.cuh"
#include "kernels/latent/sm90/values.cuh"
#include "kernels/latent/sm90/wide.h"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm90 {
namespace {

constexpr int kBlockThreads = (2 + kValueGroups) * tile::kWarpgroupThreads;
constexpr int kLoaderRegisters = 40;
constexpr int kScorerRegisters = 152;
constexpr int kValueRegisters = 160;

template <class T, bool HasRope>
FOVEAL_KERNEL(kBlockThreads, 1)
void wide_latent_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Storage>();
  if (arch::thread_index() == kBlockThreads - 1) {
    shared.stage_ring.init(kValueWarps, kWarps);
    shared.weight_ring.init(kValueWarps, tile::kWarpgroupWarps);
    shared.note_ring.init(kValueWarps + tile::kWarpgroupWarps, kWarps);
    arch::publish_barriers();
  }
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  shared.share.find(params, own_share(params));
  arch::sync_block();
  const int group = tile::warp_index() / tile::kWarpgroupWarps;
  if (group == 0) {
    arch::shrink_registers<kLoaderRegisters>();
    Loader<HasRope>().run(params, shared);
  } else if (group == 1) {
    arch::grow_registers<kScorerRegisters>();
    Scorer<T, HasRope>().run(params, shared);
  } else {
    arch::grow_registers<kValueRegisters>();
    sum_values<T>(shared, group - 2);
  }
}

template <class T>
void launch_as(const Params& params, void* stream) {
  const arch::LaunchShape shape{.blocks = params.most_shares * params.head_sets.value(),
                                .threads = kBlockThreads,
                                .shared_bytes = sizeof(Storage),
                                .overlap_previous = true};
  if (params.problem.has_rope())
    return arch::launch<wide_latent_kernel<T, true>>(shape, stream, params);
  arch::launch<wide_latent_kernel<T, false>>(shape, stream, params);
}

}  // namespace

void launch_wide(const Params& params, void* stream) {
  if (params.problem.q.dtype == Half::kDType) return launch_as<Half>(params, stream);
  launch_as<BFloat16>(params, stream);
}

}  // namespace foveal::gpu::latent::sm90
