#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr std::int64_t kTaskRows = 256;

// Merging waits on memory: an element takes about as long as this many multiply-adds.
constexpr double kElementCost = 16;

}  // namespace

void merge(const MergeProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const std::int64_t rows = problem.shape.rows();
  double passes = 1;
  for (const StateStack& stack : problem.stacks) passes += stack.count;
  const double cost = kElementCost * passes * static_cast<double>(rows) * problem.shape.width;

  parallel_for(ceil_div(rows, kTaskRows), threads_for(cost), [&](std::int64_t task) {
    kernels.merge_rows(problem, problem.stacks.data(), problem.stacks.size(), task * kTaskRows,
                       std::min(rows, (task + 1) * kTaskRows));
  });
}

}  // namespace foveal::cpu
