// The end of a softmax row: joining its parts, the sink, the divisor, the LSE and the statistics.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "tile/elements.cuh"

namespace foveal::tile {

// Some kernels keep their logits in base 2, which saves each exponential a product.
enum class LogBase : bool { kE, kTwo };

// Of some of a row's keys, whose weights are exp(logit - reference).
struct Statistics {
  float reference = -kInfinity;
  float sum = 0;
};

// What to subtract from logits. A row that has seen no key then gets weights of 0, not NaN.
FOVEAL_DEVICE float shift_for(float reference) { return reference == -kInfinity ? 0 : reference; }

// Of a logit, or of a part that has it for its reference.
template <LogBase Base = LogBase::kE>
FOVEAL_DEVICE float weight_of(float logit, float reference) {
  return arch::exp2((logit - shift_for(reference)) * (Base == LogBase::kE ? kLog2E : 1));
}

// Joins `Count` parts of a row, with the statistics `part(i)`. It calls `add(i, weight)` for each
// in turn, to add that part's sum of values.
template <LogBase Base, int Count, class Part, class Add>
FOVEAL_DEVICE Statistics join(const Part& part, const Add& add) {
  Statistics parts[Count];
  Statistics total;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    parts[i] = part(i);
    total.reference = arch::max(total.reference, parts[i].reference);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const float weight = weight_of<Base>(parts[i].reference, total.reference);
    total.sum += weight * parts[i].sum;
    add(i, weight);
  }
  return total;
}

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
