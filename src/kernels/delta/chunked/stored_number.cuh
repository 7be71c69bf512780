#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::chunked {

// An fp32, fp16 or bf16 number as it is stored. Nothing waits for the load until `value`.
struct StoredNumber {
  std::uint32_t bits = 0;

  FOVEAL_DEVICE void load(const void* data, DType dtype, std::int64_t offset = 0) {
    bits = dtype == DType::float32 ? static_cast<const std::uint32_t*>(data)[offset]
                                   : static_cast<const std::uint16_t*>(data)[offset];
  }

  [[nodiscard]] FOVEAL_DEVICE float value(DType dtype) const {
    if (dtype == DType::float16) return tile::unpack<Half>(bits, 0);
    return arch::float_from_bits(dtype == DType::float32 ? bits : bits << 16);
  }
};

}  // namespace foveal::gpu::delta::chunked
