#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/merge_splits.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"

namespace foveal::gpu {

// A kernel sees split s of batch entry b as entry b * splits + s, or s * batch + b.
enum class SplitOrder : bool { kWithinEntries, kAcrossEntries };

// Split-KV: has `launch(problem)` write a partial state for each split, and merges those into the
// problem's outputs, with its sinks.
template <class Launch>
void launch_and_merge(const AttentionProblem& problem, int splits, SplitOrder order,
                      const Call& call, const Launch& launch) {
  const Context& context = call.context;
  const RowsShape shape = problem.out_shape();
  AttentionProblem partial = problem;
  partial.options.sinks = {};
  SoftmaxOutputs& states = partial.outputs =
      scratch_state(context, {splits * shape.batch, shape.tokens, shape.heads, shape.width});
  launch(partial);

  const bool within = order == SplitOrder::kWithinEntries;
  const std::int64_t split_rows = within ? states.row_max.strides.batch : shape.rows();
  for (Strides* strides : {&states.out.strides, &states.row_max.strides, &states.row_sum.strides})
    strides->batch *= within ? splits : 1;
  const StateStack stack{.acc = states.out,
                         .row_max = states.row_max,
                         .row_sum = states.row_sum,
                         .count = splits,
                         .acc_stride = split_rows * shape.width,
                         .row_max_stride = split_rows,
                         .row_sum_stride = split_rows};
  launch_split_merge({.device = problem.device,
                      .shape = shape,
                      .stacks = {&stack, 1},
                      .sinks = problem.options.sinks,
                      .outputs = problem.outputs},
                     call.target.num_sms, context);
}

}  // namespace foveal::gpu
