#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu {

// Whether each of the pattern's blocks is whole tiles, of which it shows all but padded keys.
bool has_whole_tiles(const BlockPattern& pattern);

// Whether the problem has no mask, or one whose meetings stay in proportion to the call's inputs.
// It has queries and keys.
bool meetings_fit(const AttentionProblem& problem);

// Queues the kernels that find them in scratch memory. `column_tiles` is 1 or 2.
TileMeetings find_meetings(const AttentionProblem& problem, int column_tiles,
                           const Context& context);

}  // namespace foveal::gpu
