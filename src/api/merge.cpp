#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/fail.h"
#include "core/merge_problem.h"
#include "cpu/cpu.h"
#include "foveal/attention.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

// Up to this many states are described without the heap.
constexpr std::size_t kInlineStates = 8;

// 4 for [B, L, H, D] and 3 for [T, H, D]. Only an output can tell a batch axis from a stack's.
int merged_rank(const MergeArgs& args) {
  const auto from = [](const char* name, const Tensor& tensor, int missing_axes) {
    const Argument output({name}, tensor, missing_axes == 0 ? DTypes(kFloatTypes) : kFloat32Only);
    const int rank = output.rank() + missing_axes;
    if (rank != 3 && rank != 4) {
      fail(ErrorKind::value, name, " has shape ", output.shape(), ", but must be ",
           missing_axes == 0 ? "[B, L, H, D] or [T, H, D]" : "[B, L, H] or [T, H]");
    }
    return rank;
  };
  if (args.out) return from("out", *args.out, 0);
  if (args.lse) return from("lse", *args.lse, 1);
  if (args.statistics) return from("row_max", args.statistics->row_max, 1);
  fail(ErrorKind::value, "merge is given no output, but needs out, lse or statistics");
}

bool is_stacked(const Argument& acc, int rank) {
  if (acc.rank() == rank + 1) return true;
  acc.require_rank(rank, "that of the merged output, or one more to stack several states");
  return false;
}

StateStack stack_of(const State& state, std::int64_t index, std::span<const std::int64_t> shape,
                    const Outputs& outputs) {
  const bool batched = shape.size() == 4;
  const Argument acc({"states", index, "acc"}, state.acc, kFloatTypes);
  const bool stacked = is_stacked(acc, static_cast<int>(shape.size()));
  auto expected = state.acc.shape;
  std::ranges::copy(shape, expected.begin() + (stacked ? 1 : 0));
  const auto acc_shape = std::span(expected).first(acc.shape().values.size());
  acc.require_shape(acc_shape, "every state covers the same rows");
  outputs.check_replaceable_input(acc, stacked);

  const auto scalars = [&](const char* member, const Tensor& tensor) {
    const Argument argument({"states", index, member}, tensor, kFloat32Only);
    argument.require_shape(acc_shape.first(acc_shape.size() - 1), "acc's without its last axis");
    outputs.check_replaceable_input(argument, stacked);
    return argument.row_scalars(batched);
  };
  StateStack stack{.acc = acc.rows(batched), .row_max = scalars("row_max", state.row_max)};
  if (state.row_sum) stack.row_sum = scalars("row_sum", *state.row_sum);
  if (stacked) {
    stack.count = acc.count(0, "stacked states");
    stack.acc_stride = state.acc.strides[0];
    stack.row_max_stride = state.row_max.strides[0];
    stack.row_sum_stride = state.row_sum ? state.row_sum->strides[0] : 0;
  }
  return stack;
}

void run(const MergeArgs& args, std::span<StateStack> stacks, const Context& context) {
  const int rank = merged_rank(args);
  const Argument first({"states", 0, "acc"}, args.states.front().acc, kFloatTypes);
  const auto shape = first.shape().values.subspan(is_stacked(first, rank) ? 1 : 0);
  MergeProblem problem{.device = first.tensor().device,
                       .shape = {.batch = rank == 4 ? first.count(-4, "batch entries") : 1,
                                 .tokens = first.count(-3, "tokens"),
                                 .heads = first.count(-2, "heads"),
                                 .width = first.head_size()},
                       .stacks = stacks};

  Outputs outputs(first);
  problem.outputs = outputs.add_softmax(shape, pointer_to(args.out), pointer_to(args.lse),
                                        pointer_to(args.statistics));
  for (std::size_t i = 0; i < stacks.size(); ++i) {
    stacks[i] = stack_of(args.states[i], static_cast<std::int64_t>(i), shape, outputs);
  }
  problem.sinks = outputs.sinks(args.sinks, problem.shape.heads);

  const Backend backend = backend_for(first);
  if (problem.shape.rows() == 0) return;
  if (backend == Backend::gpu) {
    gpu::merge(problem, context);
  } else {
    cpu::merge(problem);
  }
}

}  // namespace
}  // namespace api

void merge(const MergeArgs& args, const Context& context) {
  const std::size_t count = args.states.size();
  if (count == 0) fail(ErrorKind::value, "states is empty, but must hold at least one state");
  if (count <= api::kInlineStates) {
    std::array<StateStack, api::kInlineStates> stacks;
    api::run(args, std::span(stacks).first(count), context);
  } else {
    std::vector<StateStack> stacks(count);
    api::run(args, stacks, context);
  }
}

}  // namespace foveal
