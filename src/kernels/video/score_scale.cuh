#pragma once

#include <cmath>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::gpu::video {

// Divides a 16-bit number by sqrt(head_dim) in two instructions. The result rounds to 16 bits as
// the fp32 quotient does, which in fp16 a plain product with the reciprocal does not.
class ScoreScale {
 public:
  // Both parts are positive, so that an infinity stays one.
  explicit ScoreScale(int head_dim)
      : high_(std::nextafter(1 / std::sqrt(static_cast<float>(head_dim)), 0.0F)),
        low_(static_cast<float>(1 / double{std::sqrt(static_cast<float>(head_dim))} - high_)) {}

  [[nodiscard]] FOVEAL_DEVICE float operator()(float dot) const {
    return arch::fma(dot, high_, dot * low_);
  }

 private:
  float high_;
  float low_;
};

}  // namespace foveal::gpu::video
