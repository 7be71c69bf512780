#pragma once

#include <bit>
#include <cstdint>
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

// Divides numbers below 2^31 with one multiplication. A GPU has no instruction for division.
class Divisor {
 public:
  constexpr Divisor() = default;

  constexpr explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        multiplier_(static_cast<std::uint32_t>(
            ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, value))) {}

  // These are always inlined so that cpu/simd may call them.
  [[nodiscard, gnu::always_inline]] constexpr int value() const { return value_; }

  [[gnu::always_inline]] friend constexpr int operator/(int number, const Divisor& divisor) {
    return static_cast<int>(
        std::uint64_t{static_cast<std::uint32_t>(number)} * divisor.multiplier_ >> divisor.shift_);
  }

  [[gnu::always_inline]] friend constexpr int operator%(int number, const Divisor& divisor) {
    return number - number / divisor * divisor.value_;
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

}  // namespace foveal
