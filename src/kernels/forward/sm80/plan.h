// How a call is cut into work items, and whether its blocks are gathered.
#pragma once

#include "core/attention_problem.h"
#include "kernels/common/target.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/plan/density.h"

namespace foveal::gpu::forward::sm80 {

// Whether several items may share out a tile of rows' keys.
enum class Splitting : bool { kNever, kIfFewItems };

// Whether query heads that read the same keys may share an item.
enum class Packing : bool { kNever, kIfCheaper };

Plan make_plan(const AttentionProblem& problem, Walk walk, Splitting splitting, Packing packing,
               const Target& target);

// This kernel's own, under a mask.
plan::MaskedTiles masked_tiles(const AttentionProblem& problem);

}  // namespace foveal::gpu::forward::sm80
