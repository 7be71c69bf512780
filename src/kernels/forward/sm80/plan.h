// How a call is cut into work items, and whether its blocks are gathered.
#pragma once

#include "core/attention_problem.h"
#include "kernels/forward/sm80/params.h"

namespace foveal::gpu::forward::sm80 {

// Whether several items may share out a tile of rows' keys.
enum class Splitting : bool { kNever, kIfFewItems };

// Whether query heads that read the same keys may share an item.
enum class Packing : bool { kNever, kIfCheaper };

Plan make_plan(const AttentionProblem& problem, Walk walk, Splitting splitting, Packing packing,
               int num_sms);

// Narrows a plan to `count` of each unit's items, from `first`.
Plan band_of(Plan plan, int first, int count);

// The tiles of a dense kernel that skips those which a block pattern leaves empty.
struct MaskedTiles {
  int tokens = 0;
  int keys = 0;
  double speed = 1;  // against this kernel's
};

// Whether lists can serve the problem's block pattern, and should be faster than such tiles.
bool gathers_faster(const AttentionProblem& problem, const MaskedTiles& rival);

}  // namespace foveal::gpu::forward::sm80
