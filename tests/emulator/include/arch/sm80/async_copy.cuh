// Mirrors src/arch/sm80/async_copy.cuh.
#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::emulator {

void wait_for_copies(int pending_groups);

}  // namespace foveal::emulator

namespace foveal::arch {

void copy_async(void* destination, const void* source, bool present = true);
void commit_copies();

template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

}  // namespace foveal::arch
