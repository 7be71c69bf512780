#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// The inverse of `load_matrices`.
FOVEAL_DEVICE void store_matrices(void* row, const std::uint32_t (&fragment)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
      : "memory");
}

// The inverse of `load_transposed_matrices`.
FOVEAL_DEVICE void store_transposed_matrices(void* row, const std::uint32_t (&fragment)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

// Makes this thread's ordinary stores to shared memory visible to wgmma and the copy engine.
FOVEAL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace foveal::arch
