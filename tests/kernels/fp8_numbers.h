// The FP8 formats by their definitions, in fp64.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/half.h"

namespace foveal::testing {

template <class T>
inline constexpr int kLargestCode = std::is_same_v<T, E4M3> ? 0x7E : 0x7B;

template <class T>
double fp8_value(int code) {
  constexpr bool kE4M3 = std::is_same_v<T, E4M3>;
  if (code >= 0x80) return -fp8_value<T>(code - 0x80);
  if (!kE4M3 && code == 0x7C) return std::numeric_limits<double>::infinity();
  if (code > kLargestCode<T>) return std::numeric_limits<double>::quiet_NaN();
  constexpr int kSteps = kE4M3 ? 8 : 4;
  constexpr int kBias = kE4M3 ? 7 : 15;
  const double fraction = static_cast<double>(code % kSteps) / kSteps;
  return code < kSteps ? std::ldexp(fraction, 1 - kBias)
                       : std::ldexp(1 + fraction, code / kSteps - kBias);
}

// Halfway to the next code.
template <class T>
double fp8_tie(int code) {
  return (fp8_value<T>(code) + fp8_value<T>(code + 1)) / 2;
}

// The nearest finite number, by bisection. A tie goes to the even code.
template <class T>
std::uint8_t nearest_fp8(double x) {
  if (std::isnan(x)) return 0x7F;
  int low = 0;
  for (int high = kLargestCode<T>; low < high;) {
    const int middle = (low + high) / 2;
    const double tie = fp8_tie<T>(middle);
    if (std::abs(x) > tie || (std::abs(x) == tie && middle % 2 == 1)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return static_cast<std::uint8_t>(low + (std::signbit(x) ? 0x80 : 0));
}

}  // namespace foveal::testing
