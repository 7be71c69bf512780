// The end of a softmax row: the sink, the divisor, the LSE and the statistics.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "tile/elements.cuh"

namespace foveal::tile {

struct RowResult {
  float reference;  // the weights are exp(logit - reference)
  float sum;
  float factor = 1;  // turns the accumulated row into the output

  FOVEAL_DEVICE void add_sink(const FloatVector& sinks, int head) {
    const float sink = load_element(sinks.data, sinks.dtype, head * sinks.stride);
    if (sink <= reference) {
      if (sink != -kInfinity) sum += arch::exp2((sink - reference) * kLog2E);
      return;
    }
    const float shrink = arch::exp2((reference - sink) * kLog2E);
    factor *= shrink;
    sum = sum * shrink + 1;
    reference = sink;
  }

  FOVEAL_DEVICE void normalize() { factor = sum == 0 ? 0 : factor * arch::reciprocal(sum); }

  FOVEAL_DEVICE void store(const SoftmaxOutputs& outputs, int batch, int token, int head) const {
    const auto store_one = [&](const RowScalars& target, float value) {
      if (target.data != nullptr) target.data[target.strides.offset(batch, token, head)] = value;
    };
    store_one(outputs.lse, reference + arch::log2(sum) * kLn2);
    // A maximum drops NaN, and a merge would then take the row for empty.
    store_one(outputs.row_max, sum >= 0 ? reference : sum);
    store_one(outputs.row_sum, sum);
  }
};

}  // namespace foveal::tile
