// Hopper's additions to a thread's life: elections, register budgets, overlapped launches.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// True in one lane of the warp, the same one each time. All 32 lanes call it.
FOVEAL_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A whole warpgroup returns registers to the block, or waits to take more.
template <int Count>
FOVEAL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
FOVEAL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// See `LaunchShape::overlap_previous`. Without it, both do nothing.
FOVEAL_DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

FOVEAL_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace foveal::arch
