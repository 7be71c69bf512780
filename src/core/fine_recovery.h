// Video attention's backward pass needs the fine stage's output, for delta = d_out . fine. If that
// was not kept, it is out - gate * coarse, whose rounding error grows with the coarse term.
// A query tile for which that matters is lost, and runs its fine stage again.
#pragma once

namespace foveal {

// One element's part of delta's variance, less twice what the fine output's own rounding would
// give.
constexpr float rounding_excess(float d_out, float out, float fine) {
  return d_out * d_out * (out * out - 2 * fine * fine);
}

// From the sum over a tile, which is NaN if out overflowed.
constexpr bool is_lost(float excess) { return !(excess <= 0); }

}  // namespace foveal
