#pragma once

#include "machine.h"

namespace foveal::emulator {

// Wakes the waiting warps if every warp that has not exited is among them.
void finish_block_sync(Block& block);

}  // namespace foveal::emulator
