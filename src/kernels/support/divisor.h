#pragma once

#include <bit>
#include <cstdint>

namespace foveal::gpu {

// Division by a positive number that the host knows, as a product and a shift. The GPU's own takes
// some twenty dependent instructions.
class Divisor {
 public:
  struct Result {
    unsigned quotient;
    unsigned remainder;
  };

  explicit constexpr Divisor(int divisor)
      : divisor_(divisor),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(divisor - 1)))),
        multiplier_(static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) - 1) / divisor + 1)) {}

  // Exact for every `number` below 2^31.
  [[nodiscard]] constexpr Result divide(unsigned number) const {
    const std::uint64_t product = std::uint64_t{multiplier_} * number;
    const auto quotient = static_cast<unsigned>(product >> shift_);
    return {quotient, number - quotient * divisor_};
  }

 private:
  unsigned divisor_;
  int shift_;
  std::uint32_t multiplier_;
};

}  // namespace foveal::gpu
