#pragma once

#include "kernels/masks/block_digest.h"

namespace foveal::gpu {

// Queues a kernel that works out the band's `seen` and `unchanged` from `visible`, and adds to
// `real`. It must follow `mark_blocks`.
void reduce_rows(const BlockDigest::Params& digest, void* stream);

}  // namespace foveal::gpu
