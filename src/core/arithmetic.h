#pragma once

#include <limits>

namespace foveal {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// For a count of zero or more and a positive divisor.
template <class Int>
constexpr Int ceil_div(Int count, Int divisor) {
  return (count + divisor - 1) / divisor;
}

template <class Int>
constexpr Int round_up(Int count, Int multiple) {
  return ceil_div(count, multiple) * multiple;
}

}  // namespace foveal
