#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Has TMA add adjacent fp32 numbers in shared memory to those in global memory, each
// atomically. Both addresses and `bytes` are multiples of 16. It is committed and awaited like
// `store_box`.
FOVEAL_DEVICE void add_floats(float* destination, const void* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

}  // namespace foveal::arch
