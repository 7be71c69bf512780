// Cuts the delta rule into tasks. The rows of a state never mix, so results do not change with how
// they are shared out.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace foveal::cpu {
namespace {

// For each element of a state: the arithmetic of a token, and loading and storing it.
constexpr double kTokenCost = 4;
constexpr double kStateCost = 16;

// Each part of a head prepares the same keys again, so heads are cut only to get this many tasks.
constexpr int kTasksPerThread = 2;

// A decaying state passes through the subnormal numbers, on which x86 is many times slower.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(previous_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(previous_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  unsigned previous_ = _mm_getcsr();
#endif
};

void clear_rows(const DeltaProblem& problem, int first_token, int end_token) {
  const Rows& out = problem.out;
  const std::int64_t element_bytes = size_of(out.dtype);
  for (int token = first_token; token < end_token; ++token) {
    for (int head = 0; head < problem.value_heads; ++head) {
      std::memset(static_cast<char*>(out.data) + out.strides.offset(0, token, head) * element_bytes,
                  0, static_cast<std::size_t>(problem.value_dim * element_bytes));
    }
  }
}

// Longest first, so that the threads end together. They point into `step_slots`.
std::vector<DeltaSequence> plan_sequences(const DeltaProblem& problem,
                                          std::vector<int>& step_slots) {
  std::vector<DeltaSequence> sequences;
  step_slots.resize(static_cast<std::size_t>(std::int64_t{problem.sequences} * problem.steps));
  std::int64_t chunks = 0;
  for (int index = 0; index < problem.sequences; ++index) {
    const SequenceSlots slots = problem.slots_of(index);
    int* own_slots = step_slots.data() + std::int64_t{index} * problem.steps;
    for (int step = 0; step < problem.steps; ++step) {
      own_slots[step] = problem.step_slot(index, step);
    }
    const bool saves_steps = problem.step_states.present() && !slots.padding;
    sequences.push_back({.batch = problem.batch_of(index),
                         .tokens = problem.tokens_of(index),
                         .slots = slots,
                         .first_chunk = chunks,
                         .step_slots = saves_steps ? own_slots : nullptr});
    chunks += problem.chunks_of(index);
  }
  std::ranges::sort(sequences, std::greater{},
                    [](const DeltaSequence& sequence) { return sequence.tokens.count; });
  return sequences;
}

void run(const DeltaProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  std::vector<int> step_slots;
  const std::vector<DeltaSequence> sequences = plan_sequences(problem, step_slots);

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
    kernels.delta_rule(problem, task, thread_workspace(kernels.delta_workspace_bytes));
  });

  const TokenRange owned = problem.owned_tokens();
  clear_rows(problem, 0, owned.first);
  clear_rows(problem, owned.first + owned.count, problem.tokens);
}

}  // namespace

void delta_rule(const DeltaProblem& problem) {
  with_scratch("delta_rule", [&] { run(problem); });
}

}  // namespace foveal::cpu
