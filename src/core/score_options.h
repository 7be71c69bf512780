#pragma once

#include <cstdint>

#include "core/views.h"

namespace foveal {

// An open side of a window. Validation keeps windows within it, and q_offset within half of it.
inline constexpr std::int64_t kUnbounded = std::int64_t{1} << 60;

// What every kind of softmax attention may do to its scores. A new member stops
// kernels/common/needs.cpp from compiling until it says which routes may receive it.
struct ScoreOptions {
  float scale = 1;
  float softcap = 0;
  std::int64_t window_left = kUnbounded;
  std::int64_t window_right = kUnbounded;  // 0 when causal
  FloatVector sinks{};
};

}  // namespace foveal
