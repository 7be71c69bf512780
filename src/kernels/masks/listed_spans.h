#pragma once

#include "core/block_pattern.h"
#include "kernels/masks/block_digest.h"

namespace foveal::gpu {

// Whether `digest_listed_spans` suits the pattern: its blocks are large, and have inner masks.
bool has_large_inner_masks(const BlockPattern& pattern);

// Queues two kernels that do the work of `mark_blocks` and `reduce_rows`, but write `visible` only
// where a tile of keys can meet a listed block. So their time follows the number of blocks.
void digest_listed_spans(const BlockDigest::Params& digest, void* stream);

}  // namespace foveal::gpu
