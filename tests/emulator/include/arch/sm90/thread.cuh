// Mirrors src/arch/sm90/thread.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::emulator {

void set_registers(int count);

}  // namespace foveal::emulator

namespace foveal::arch {

bool elect_one();

template <int Count>
void shrink_registers() {
  emulator::set_registers(Count);
}

template <int Count>
void grow_registers() {
  emulator::set_registers(Count);
}

// Launches never overlap here.
inline void allow_next_kernel() {}
inline void wait_for_previous_kernel() {}

}  // namespace foveal::arch
