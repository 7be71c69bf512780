// Joins softmax states: with m the largest row_max and w = exp(row_max - m),
// acc = sum of w * acc and row_sum = sum of w * row_sum. A warp takes one row.
#include "kernels/common/merge.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/scratch.h"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kMaxStacks = 8;
constexpr int kWideColumns = 4;  // for each lane, when every row is aligned

struct MergeParams {
  StateStack stacks[kMaxStacks];
  int stack_count;
  RowsShape shape;
  FloatVector sinks;
  SoftmaxOutputs outputs;
};

// -inf for an empty state, and for one past the end.
FOVEAL_DEVICE float maximum_of(const StateStack& stack, int state, const GridRow& row) {
  if (state >= stack.count) return -kInfinity;
  const float value =
      stack.row_max.data[state * stack.row_max_stride + row.offset(stack.row_max.strides)];
  return value == kInfinity ? -kInfinity : value;
}

FOVEAL_DEVICE tile::RowResult merge_statistics(const MergeParams& params, const GridRow& row) {
  float maximum = -kInfinity;
  for (int i = 0; i < params.stack_count; ++i) {
    const StateStack& stack = params.stacks[i];
    for (int state = tile::lane_index(); state < stack.count; state += tile::kWarpThreads) {
      maximum = arch::max(maximum, maximum_of(stack, state, row));
    }
  }
  maximum = tile::max_over_lanes<tile::kWarpThreads>(maximum);

  float sum = 0;
  for (int i = 0; i < params.stack_count; ++i) {
    const StateStack& stack = params.stacks[i];
    for (int state = tile::lane_index(); state < stack.count; state += tile::kWarpThreads) {
      const float weight = tile::weight_of(maximum_of(stack, state, row), maximum);
      const float own_sum =
          stack.row_sum.data == nullptr
              ? 1
              : stack.row_sum
                    .data[state * stack.row_sum_stride + row.offset(stack.row_sum.strides)];
      if (weight != 0) sum += weight * own_sum;
    }
  }
  return {.reference = maximum, .sum = tile::sum_over_lanes<tile::kWarpThreads>(sum)};
}

// `first` points to this lane's columns of the stack's first state.
template <int Columns, class T>
FOVEAL_DEVICE void add_stack(float (&total)[Columns], const T* first, const StateStack& stack,
                             const GridRow& row, float reference) {
  for (int base = 0; base < stack.count; base += tile::kWarpThreads) {
    const float own_weight =
        tile::weight_of(maximum_of(stack, base + tile::lane_index(), row), reference);
    const int states = std::min(stack.count - base, int{tile::kWarpThreads});
#pragma unroll 8
    for (int state = 0; state < states; ++state) {
      const auto values = tile::load_vector<Columns>(first + (base + state) * stack.acc_stride);
      const float weight = arch::shuffle(own_weight, state);
#pragma unroll
      for (int i = 0; i < Columns; ++i) {
        total[i] += weight == 0 ? 0 : weight * arch::to_float(values.elements[i]);
      }
    }
  }
}

template <int Columns>
FOVEAL_KERNEL(kRowGridThreads, 8)
void merge_kernel(const FOVEAL_GRID_CONSTANT MergeParams params) {
  const GridRow row(params.shape);
  arch::wait_for_previous_kernel();
  if (row.batch >= params.shape.batch) return;

  tile::RowResult result = merge_statistics(params, row);
  const float reference = result.reference;
  if (params.sinks.data != nullptr) result.add_sink(params.sinks, row.head);
  if (params.outputs.normalized()) result.normalize();

  const Rows& out = params.outputs.out;
  const int width = out.data == nullptr ? 0 : params.shape.width;
  for (int base = 0; base < width; base += Columns * tile::kWarpThreads) {
    const int column = base + Columns * tile::lane_index();
    float total[Columns] = {};
    for (int i = 0; i < params.stack_count; ++i) {
      const StateStack& stack = params.stacks[i];
      // Lanes past the row's end keep step with the others, on a column that exists.
      const std::int64_t offset = row.offset(stack.acc.strides) + std::min(column, width - Columns);
      tile::with_elements(stack.acc.data, stack.acc.dtype, [&](const auto* acc) {
        add_stack(total, acc + offset, stack, row, reference);
      });
    }
#pragma unroll
    for (int i = 0; i < Columns; ++i) total[i] *= result.factor;
    if (column < width)
      tile::store_as(out.data, out.dtype, row.offset(out.strides) + column, total);
  }

  // The statistics go last, since they may overwrite those of a state.
  arch::sync_warp();
  if (tile::lane_index() == 0) result.store(params.outputs, row.batch, row.token, row.head);
}

bool has_wide_rows(const MergeParams& params) {
  const auto aligned = [&](const StateStack& stack) {
    return is_aligned(stack.acc, params.shape) &&
           (stack.count == 1 || stack.acc_stride * size_of(stack.acc.dtype) % kRowAlignment == 0);
  };
  return params.shape.width % kWideColumns == 0 && is_aligned(params.outputs.out, params.shape) &&
         std::all_of(params.stacks, params.stacks + params.stack_count, aligned);
}

void launch_once(const MergeParams& params, void* stream) {
  arch::LaunchShape grid = row_grid(params.shape);
  grid.overlap_previous = true;
  if (has_wide_rows(params)) {
    arch::launch<merge_kernel<kWideColumns>>(grid, stream, params);
  } else {
    arch::launch<merge_kernel<1>>(grid, stream, params);
  }
}

}  // namespace

void launch_merge(const MergeProblem& problem, const Context& context) {
  MergeParams params{
      .stacks = {}, .stack_count = 0, .shape = problem.shape, .sinks = {}, .outputs = {}};
  // Stacks that do not fit one launch are folded into a running state, which takes the first place.
  if (problem.stacks.size() > kMaxStacks) params.outputs = scratch_state(context, problem.shape);
  for (const StateStack& stack : problem.stacks) {
    if (params.stack_count == kMaxStacks) {
      launch_once(params, context.stream);
      params.stacks[0] = {params.outputs.out, params.outputs.row_max, params.outputs.row_sum};
      params.stack_count = 1;
    }
    params.stacks[params.stack_count++] = stack;
  }
  params.sinks = problem.sinks;
  params.outputs = problem.outputs;
  launch_once(params, context.stream);
}

}  // namespace foveal::gpu
