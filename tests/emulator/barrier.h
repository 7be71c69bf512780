#pragma once

#include <functional>

#include "arch/sm90/barrier.cuh"
#include "machine.h"

namespace foveal::emulator {

// Calls `write` at some later time, and then counts `bytes` at the `barrier` of `block`.
void write_async(Block& block, const arch::Barrier& barrier, int bytes,
                 std::function<void()> write);

// Calls `write` at some later time. The barrier's phase does not complete before.
void hold_for_write(const arch::Barrier& barrier, std::function<void()> write);

}  // namespace foveal::emulator
