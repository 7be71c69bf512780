#pragma once

#include <functional>

#include "arch/sm90/barrier.cuh"

namespace foveal::emulator {

// Calls `write` at some later time, and then counts `bytes` at `barrier`.
void write_async(const arch::Barrier& barrier, int bytes, std::function<void()> write);

}  // namespace foveal::emulator
