#pragma once

#include <cmath>

namespace foveal::gpu {

// 1 / sqrt(head_dim) as a sum. Both parts are positive, so that an infinity stays one.
struct ScoreScale {
  float high;
  float low;

  explicit ScoreScale(int head_dim)
      : high(std::nextafter(1 / std::sqrt(static_cast<float>(head_dim)), 0.0F)),
        low(static_cast<float>(1 / double{std::sqrt(static_cast<float>(head_dim))} - high)) {}
};

}  // namespace foveal::gpu
