#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "core/arithmetic.h"
#include "core/quantize_problem.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr int kTaskTokens = 64;

// An element takes about as long as this many multiply-adds.
constexpr double kElementCost = 16;

template <class Function>
void for_each_task(const RowsShape& shape, Function function) {
  const int batch_tasks = ceil_div(shape.tokens, kTaskTokens);
  const int threads = threads_for(kElementCost * static_cast<double>(shape.rows()) * shape.width);
  parallel_for(std::int64_t{shape.batch} * batch_tasks, threads, [&](std::int64_t index) {
    const int first = static_cast<int>(index % batch_tasks) * kTaskTokens;
    function(QuantizeTask{.batch = static_cast<int>(index / batch_tasks),
                          .tokens = {first, std::min(kTaskTokens, shape.tokens - first)}});
  });
}

// Dividing keeps the order of numbers, so the largest of the tasks' scales is that of all their x.
void find_scales(const QuantizeProblem& problem, const Kernels& kernels) {
  const RowsShape& shape = problem.shape;
  const Strides& strides = problem.scale.strides;
  const auto scale = [&](int batch, int head) -> float& {
    return problem.scale.data[strides.offset(batch, 0, head)];
  };
  for (int batch = 0; batch < shape.batch; ++batch) {
    for (int head = 0; head < shape.heads; ++head) scale(batch, head) = kSmallestScale;
  }

  std::mutex mutex;
  for_each_task(shape, [&](const QuantizeTask& task) {
    std::vector<float> largest(static_cast<std::size_t>(shape.heads));
    kernels.find_largest(problem, task, largest.data());
    const std::scoped_lock lock(mutex);
    for (int head = 0; head < shape.heads; ++head) {
      scale(task.batch, head) =
          std::max(scale(task.batch, head), fp8_scale_for(largest[head], problem.out.dtype));
    }
  });
}

}  // namespace

void quantize(const QuantizeProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  if (problem.finds_scale) with_scratch("quantize", [&] { find_scales(problem, kernels); });
  for_each_task(problem.shape, [&](const QuantizeTask& task) { kernels.quantize(problem, task); });
}

}  // namespace foveal::cpu
