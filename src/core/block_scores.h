// The scores that decide a list of blocks, on every back end.
#pragma once

#include "core/paged_problem.h"

namespace foveal {

inline constexpr float kInitScore = 1e30F;
inline constexpr float kLocalScore = 1e29F;
inline constexpr float kNanScore = -1e30F;

// `visible` is the number of blocks that the token can see.
constexpr float forced_score(const SelectProblem& problem, float score, int block, int visible) {
  if (block >= visible - problem.local_blocks) return kLocalScore;
  return block < problem.init_blocks ? kInitScore : score;
}

}  // namespace foveal
