// A warp's rows after their last tile of keys.
#pragma once

#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/views.h"
#include "tile/fp8_softmax.cuh"
#include "tile/fragments.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

struct RowTotals {
  RowResult own;
  float factors[kThreadRows];  // turn the accumulated rows into the output

  // Which of this thread's two rows `own` is.
  FOVEAL_DEVICE static int own_row() { return lane_index() % 2; }

  // The arguments name `own`.
  FOVEAL_DEVICE void store(const SoftmaxOutputs& outputs, int batch, int token, int head) const {
    if (lane_index() % kRowLanes < kThreadRows) own.store(outputs, batch, token, head);
  }
};

// `value_scale` counts only with FP8 weights.
template <class Softmax, class OwnHead>
FOVEAL_DEVICE RowTotals total_rows(const Softmax& softmax, const AttentionProblem& problem,
                                   const OwnHead& own_head, float value_scale) {
  RowResult own = softmax.own_row();
  if constexpr (std::is_same_v<Softmax, Fp8Softmax>) own.factor *= value_scale;
  if (problem.options.sinks.data != nullptr) [[unlikely]] {
    own.add_sink(problem.options.sinks, own_head());
  }
  if (problem.outputs.normalized()) own.normalize();
  const float other = arch::shuffle_xor(own.factor, 1);
  const bool first = RowTotals::own_row() == 0;
  return {own, {first ? own.factor : other, first ? other : own.factor}};
}

}  // namespace foveal::tile
