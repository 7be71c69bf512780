// What each row of queries adds to the formulas of a backward pass.
#pragma once

#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/large_lse.h"
#include "foveal/tensor.h"

namespace foveal::gpu {

// An idle row adds nothing to any gradient: it is not live, it sees no key, or its d_out and d_lse
// are all zeros. Its weights come out as exp2(-inf).
struct alignas(8) RowTerm {
  float lse2 = std::numeric_limits<float>::infinity();  // the LSE in base 2; this value if idle
  float delta = 0;

  [[nodiscard]] constexpr bool idle() const {
    return lse2 == std::numeric_limits<float>::infinity();
  }

  // See core/large_lse.h.
  [[nodiscard]] constexpr bool is_large(DType inputs) const {
    const float largest = largest_plain_lse(inputs) * kLog2E;
    return (lse2 > largest || lse2 < -largest) && !idle();
  }
};

// [batch, head, token], over q's axes.
struct RowTerms {
  RowTerm* data = nullptr;
  int heads = 0;
  int tokens = 0;

  [[nodiscard]] constexpr RowTerm* of_head(int batch, int head) const {
    return data + (std::int64_t{batch} * heads + head) * tokens;
  }
};

}  // namespace foveal::gpu
