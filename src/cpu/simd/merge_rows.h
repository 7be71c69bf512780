#pragma once

#include <cstddef>
#include <cstdint>

#include "core/merge_problem.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/row_total.h"

namespace foveal::cpu::FOVEAL_ISA {

// Calls `function(stack, index, max, sum)` for each state of a row.
template <class Function>
FOVEAL_INLINE void for_each_state(const StateStack* stacks, std::size_t stack_count, RowIndex row,
                                  Function function) {
  for (const StateStack* stack = stacks; stack != stacks + stack_count; ++stack) {
    const std::int64_t max_at = offset_of(stack->row_max.strides, row);
    const std::int64_t sum_at = offset_of(stack->row_sum.strides, row);
    const float* sums = stack->row_sum.data;
    for (int index = 0; index < stack->count; ++index) {
      function(*stack, index, stack->row_max.data[max_at + index * stack->row_max_stride],
               sums != nullptr ? sums[sum_at + index * stack->row_sum_stride] : 1.0F);
    }
  }
}

// A row is read in full before it is written, so an output may be one of the states.
inline void merge_rows(const MergeProblem& problem, const StateStack* stacks,
                       std::size_t stack_count, std::int64_t first_row, std::int64_t end_row) {
  const RowsShape& shape = problem.shape;
  const bool wants_acc = problem.outputs.out.data != nullptr;
  RowTotal total;
  for (std::int64_t number = first_row; number < end_row; ++number) {
    const std::int64_t token = number / shape.heads;
    const RowIndex row{static_cast<int>(token / shape.tokens),
                       static_cast<int>(token % shape.tokens),
                       static_cast<int>(number % shape.heads)};
    total.clear(shape.width);

    // The final maximum comes first, so that a state of no weight is known before its acc is read.
    if (problem.sinks.data != nullptr) {
      const float sink = element_of(problem.sinks, row.head);
      if (!RowTotal::is_empty_state(sink, 1)) total.raise_max(sink);
    }
    for_each_state(stacks, stack_count, row, [&](const StateStack&, int, float max, float sum) {
      if (!RowTotal::is_empty_state(max, sum)) total.raise_max(max);
    });
    for_each_state(
        stacks, stack_count, row, [&](const StateStack& stack, int index, float max, float sum) {
          const std::int64_t at = offset_of(stack.acc.strides, row) + index * stack.acc_stride;
          with_typed(stack.acc.data, stack.acc.dtype,
                     [&](const auto* acc) { total.add(wants_acc ? acc + at : nullptr, max, sum); });
        });
    total.finish(problem.sinks, problem.outputs, row);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
