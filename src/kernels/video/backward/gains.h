// Keeps the coarse branch's backward pass within fp16's range. Its d_out is a sum over a tile,
// which under loss scaling overflows long before any gradient does. So the pass runs on d_out times
// a power of two, its gain, and its fp32 results are divided by that.
#pragma once

#include "core/backward_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::video {

struct Gains {
  const float* data = nullptr;  // [batch, KV head]; absent if all are 1
  int kv_heads = 1;

  // For a head of a tensor with `heads`.
  [[nodiscard]] constexpr float at(int batch, int head, int heads) const {
    return data == nullptr ? 1 : data[batch * kv_heads + head / (heads / kv_heads)];
  }
};

// Writes the fp32 `d_out` times the gains to the problem's, and scales the terms to match.
Gains apply_gains(const Rows& d_out, const BackwardProblem& problem, const RowTerms& terms,
                  const Context& context);

}  // namespace foveal::gpu::video
