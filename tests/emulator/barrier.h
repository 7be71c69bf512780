#pragma once

#include <functional>

#include "arch/sm90/barrier.cuh"
#include "machine.h"

namespace foveal::emulator {

// Block `rank` of this thread's cluster, which must still be running.
Block& cluster_block(int rank);

// Calls `write` at some later time, and then counts `bytes` at `target`'s own copy of `barrier`.
void write_async(Block& target, const arch::Barrier& barrier, int bytes,
                 std::function<void()> write);

}  // namespace foveal::emulator
