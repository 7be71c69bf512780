#pragma once

#include "kernels/masks/block_digest.h"

namespace foveal::gpu {

// Queues a kernel that writes the band's rows of `visible` and zeroes the counter. For the first
// band it also starts `real`.
void mark_blocks(const BlockDigest::Params& digest, void* stream);

}  // namespace foveal::gpu
