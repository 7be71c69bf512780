#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/delta_tasks.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// They point into `step_slots`.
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
  return sequences;
}

void run(const DeltaProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  std::vector<int> step_slots;
  for_each_delta_task(problem, plan_sequences(problem, step_slots), [&](const DeltaTask& task) {
    kernels.delta_rule(problem, task, thread_workspace(kernels.delta_workspace_bytes));
  });
  clear_unowned_rows(problem, problem.out, problem.value_heads, problem.value_dim);
}

}  // namespace

void delta_rule(const DeltaProblem& problem) {
  with_scratch("delta_rule", [&] { run(problem); });
}

}  // namespace foveal::cpu
