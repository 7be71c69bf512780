#pragma once

#include "machine.h"

namespace foveal::emulator {

// Each wakes the waiting warps if every warp that has not exited is among them.
void finish_block_sync(Block& block);
void finish_cluster_sync(Cluster& cluster);

}  // namespace foveal::emulator
