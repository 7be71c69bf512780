#pragma once

#include "kernels/common/route.h"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu::backward::sm80 {

// Hopper's kernels fail on a row whose LSE is large, or whose dS overflows fp16. This queues
// kernels that look for one, and then find every gradient again. Without one, they end at once.
// It also finds d_mask, if that is wanted.
void launch_after_hopper(const BackwardPasses& passes, const TileMeetings& meetings,
                         const Call& call);

}  // namespace foveal::gpu::backward::sm80
