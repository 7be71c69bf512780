// The portable kernel, with one bulk copy for each row. Unlike copies of chunks, those do not hold
// their warps up while memory is busy.
#include <cstddef>
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/latent/launch.h"
#include "kernels/latent/sm80/kernel.cuh"
#include "kernels/latent/sm90/wide.h"

namespace foveal::gpu::latent {
namespace sm90 {
namespace {

// As sm80::ChunkCopies.
class RowCopies {
 public:
  template <class Shared>
  FOVEAL_DEVICE static void init(Shared& shared) {
    if (arch::thread_index() != tile::kWarpThreads) return;
    for (int stage = 0; stage < Shared::kStages; ++stage)
      arch::init_barrier(shared.landed[stage], kWarps);
    arch::publish_barriers();
  }

  template <class Format, int Rows>
  FOVEAL_DEVICE static void start(const LatentProblem& problem, sm80::Storage<Format, Rows>& shared,
                                  int step, int stage, bool is_live) {
    if (!is_live) return;
    const int lane = tile::lane_index();
    const int first_key = arch::thread_index() / tile::kWarpThreads * sm80::kWarpKeys;
    const int bytes = sm80::row_bytes<Format>(problem);
    auto* const rows = shared.stages[stage] + first_key;
    const bool has_row = lane < sm80::kWarpKeys;
    const std::byte* const address =
        has_row ? shared.addresses[step % sm80::kRingSteps][first_key + lane] : nullptr;
    const std::uint32_t unseen = arch::ballot(has_row && address == nullptr);
    if (unseen != 0) [[unlikely]] {
      for (std::uint32_t rest = unseen; rest != 0; rest &= rest - 1) {
        for (int offset = 16 * lane; offset < bytes; offset += 16 * tile::kWarpThreads)
          arch::store_shared(rows[arch::lowest_bit(rest)] + offset, {});
      }
      arch::fence_async_proxy();
      arch::sync_warp();
    }
    if (lane == 0) {
      arch::arrive_expecting(shared.landed[stage],
                             (sm80::kWarpKeys - arch::count_bits(unseen)) * bytes);
    }
    arch::sync_warp();
    if (address != nullptr) arch::load_bytes(rows[lane], address, bytes, shared.landed[stage]);
    arch::sync_warp();
  }

  template <class Shared>
  FOVEAL_DEVICE void wait(Shared& shared, int stage) {
    arch::wait(shared.landed[stage], parities_ >> stage & 1);
    parities_ ^= 1 << stage;
    arch::sync_warp();
  }

 private:
  int parities_ = 0;
};

template <class Format>
PieceLauncher launcher_for(int rows) {
  if (rows == kRowStep) return sm80::launch_with_rows<Format, kRowStep, RowCopies>;
  if (rows == 2 * kRowStep) return sm80::launch_with_rows<Format, 2 * kRowStep, RowCopies>;
  return nullptr;
}

}  // namespace
}  // namespace sm90

PieceLauncher hopper_launcher(const LatentCache& cache, int rows) {
  if (rows == kWideRows) return sm90::launch_wide;
  // Bulk copies gain most on few heads with long lists, which these two formats serve.
  if (cache.dtype == BFloat16::kDType) return sm90::launcher_for<sm80::Plain<BFloat16>>(rows);
  if (cache.format != LatentFormat::bytes_656) return nullptr;
  return sm90::launcher_for<sm80::Packed656>(rows);
}

}  // namespace foveal::gpu::latent
