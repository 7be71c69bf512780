#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "tile/key_bits.h"

namespace foveal::gpu {

// Queues a kernel that digests the problem's element mask into scratch memory, for tiles of
// `tile_tokens` tokens by `tile_heads` heads.
tile::MaskSummary summarize_mask(const AttentionProblem& problem, int tile_tokens, int tile_heads,
                                 const Context& context);

}  // namespace foveal::gpu
