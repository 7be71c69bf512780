#include "cpu/delta_tasks.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/arithmetic.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// For each element of a state: the arithmetic of a token, and loading and storing it.
constexpr double kTokenCost = 4;
constexpr double kStateCost = 16;

// Each part of a head prepares the same keys again, so heads are cut only to get this many tasks.
constexpr int kTasksPerThread = 2;

}  // namespace

void for_each_delta_task(const DeltaProblem& problem, std::vector<DeltaSequence> sequences,
                         const std::function<void(const DeltaTask&)>& scan) {
  // Longest first, so that the threads end together.
  std::ranges::sort(sequences, std::greater{},
                    [](const DeltaSequence& sequence) { return sequence.tokens.count; });
  double cost = 0;
  for (const DeltaSequence& sequence : sequences) {
    cost += kStateCost + kTokenCost * sequence.tokens.count;
  }
  const int threads = threads_for(cost * problem.value_heads * problem.value_dim * problem.key_dim);

  // The longest sequence decides, since short ones beside it do not keep a thread busy.
  int task_rows = round_up(problem.value_dim, kDeltaRowStep);
  if (threads > 1) {
    const double longest = kStateCost + kTokenCost * sequences.front().tokens.count;
    const double whole_tasks = cost / longest * problem.value_heads;
    const int parts = static_cast<int>(std::max(1.0, threads * kTasksPerThread / whole_tasks));
    task_rows = round_up(ceil_div(problem.value_dim, parts), kDeltaRowStep);
  }
  const int parts = ceil_div(problem.value_dim, task_rows);

  const std::int64_t task_count = std::ssize(sequences) * problem.value_heads * parts;
  parallel_for(task_count, threads, [&](std::int64_t index) {
    const auto head = static_cast<int>(index / parts % problem.value_heads);
    const int first_row = static_cast<int>(index % parts) * task_rows;
    const DeltaTask task{
        .sequence = sequences[static_cast<std::size_t>(index / parts / problem.value_heads)],
        .head = head,
        .key_head = problem.key_head(head),
        .first_row = first_row,
        .row_count = std::min(task_rows, problem.value_dim - first_row)};
    [[maybe_unused]] const FlushSubnormals flush;
    scan(task);
  });
}

void clear_unowned_rows(const DeltaProblem& problem, const Rows& rows, int heads, int width) {
  const TokenRange owned = problem.owned_tokens();
  const std::int64_t element_bytes = size_of(rows.dtype);
  for (int unowned = 0; unowned < problem.tokens - owned.count; ++unowned) {
    const int token = unowned < owned.first ? unowned : unowned + owned.count;
    for (int head = 0; head < heads; ++head) {
      std::memset(
          static_cast<char*>(rows.data) + rows.strides.offset(0, token, head) * element_bytes, 0,
          static_cast<std::size_t>(width * element_bytes));
    }
  }
}

}  // namespace foveal::cpu
