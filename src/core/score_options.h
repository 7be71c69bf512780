#pragma once

#include <cstdint>

#include "core/views.h"

namespace foveal {

// An open side of a window. Validation keeps windows within it, and q_offset within half of it.
inline constexpr std::int64_t kUnbounded = std::int64_t{1} << 60;

// With ALiBi, validation keeps q_offset within this, so that a distance to a key fits an int.
inline constexpr std::int64_t kMostAlibiOffset = 1 << 29;

// After any cap, the query at position p adds -slope * |p - j| to key j's logit.
struct AlibiSlopes {
  const float* data = nullptr;  // null means absent
  std::int64_t sequence_stride = 0;
  std::int64_t head_stride = 0;

  // These are always inlined so that cpu/simd may call them.
  [[nodiscard, gnu::always_inline]] constexpr bool present() const { return data != nullptr; }

  [[nodiscard, gnu::always_inline]] constexpr float at(int sequence, int head) const {
    return data[sequence * sequence_stride + head * head_stride];
  }
};

// What every kind of softmax attention may do to its scores. A new member stops
// kernels/common/needs.cpp from compiling until it says which routes may receive it.
struct ScoreOptions {
  float scale = 1;
  float softcap = 0;
  std::int64_t window_left = kUnbounded;
  std::int64_t window_right = kUnbounded;  // 0 when causal
  FloatVector sinks{};
  AlibiSlopes alibi{};
};

}  // namespace foveal
