// The 16-bit formats, as storage only. Each back end has its own conversions.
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

}  // namespace foveal
