#pragma once

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

struct QuantizeArgs {
  Tensor x;    // [B, L, H, D] or [T, H, D]; fp32, fp16 or bf16
  Tensor out;  // as x; e4m3 or e5m2

  // fp32. It broadcasts against x, and is constant along the last axis.
  Tensor scale;

  // If true, `scale` is an output, and is constant along the tokens too. Each of its entries
  // becomes the largest finite |x| that shares it, over out's largest number, and at least 2^-126.
  bool find_scale = true;
};

// out = x / scale, rounded to the nearest FP8 number. Too large a quotient gives the largest,
// and an x that is not finite gives NaN.
FOVEAL_API void quantize(const QuantizeArgs& args, const Context& context = {});

}  // namespace foveal
