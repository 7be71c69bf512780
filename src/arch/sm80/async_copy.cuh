// Copies of 16 bytes from global to shared memory, which each thread issues and waits for itself.
// Other threads may read them after that wait and a barrier; wgmma also needs `fence_async_proxy`.
#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Both addresses are aligned to 16 bytes. Unless `present`, zeros land and `source` is not read.
FOVEAL_DEVICE void copy_async(void* destination, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
               "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

// Closes a group, which may be empty.
FOVEAL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's latest `Pending` committed groups have landed.
template <int Pending>
FOVEAL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace foveal::arch
