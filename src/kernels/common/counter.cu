#include "kernels/common/counter.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "foveal/context.h"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

FOVEAL_KERNEL(tile::kWarpThreads, 1) void zero_counter_kernel(std::uint32_t* const counter) {
  arch::allow_next_kernel();
  if (arch::thread_index() == 0) *counter = 0;
}

}  // namespace

std::uint32_t* zeroed_counter(const Context& context) {
  auto* const counter = scratch<std::uint32_t>(context, 1);
  arch::launch<zero_counter_kernel>({.threads = tile::kWarpThreads}, context.stream, counter);
  return counter;
}

}  // namespace foveal::gpu
