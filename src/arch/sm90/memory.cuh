#pragma once

#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Makes this thread's ordinary stores to shared memory visible to wgmma and TMA.
FOVEAL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace foveal::arch
