// The 16-bit and 8-bit formats, as storage only. Each back end has its own conversions.
#pragma once

#include <cstdint>

#include "foveal/tensor.h"

namespace foveal {

struct Half {
  static constexpr DType kDType = DType::float16;
  std::uint16_t bits;
};

struct BFloat16 {
  static constexpr DType kDType = DType::bfloat16;
  std::uint16_t bits;
};

// It has no infinity.
struct E4M3 {
  static constexpr DType kDType = DType::float8_e4m3;
  static constexpr float kLargest = 448;
  std::uint8_t bits;
};

struct E5M2 {
  static constexpr DType kDType = DType::float8_e5m2;
  static constexpr float kLargest = 57344;
  std::uint8_t bits;
};

constexpr bool is_fp8(DType dtype) { return dtype == E4M3::kDType || dtype == E5M2::kDType; }

}  // namespace foveal
