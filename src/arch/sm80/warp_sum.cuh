#pragma once

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// Over all 32 lanes, in one instruction.
FOVEAL_DEVICE int sum_over_warp(int value) { return __reduce_add_sync(~0U, value); }

}  // namespace foveal::arch
