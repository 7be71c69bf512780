// What one block does: a run of one sequence's tokens, for some rows of one value head's state.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/delta_saved.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "kernels/common/delta_sequences.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/plan.h"
#include "kernels/delta/prefetch.cuh"

namespace foveal::gpu::delta::chunked {

// Where there is no list. It takes a whole warp.
FOVEAL_DEVICE Task equal_task(const Params& params, int index) {
  const DeltaProblem& problem = params.problem;
  const Plan& plan = params.plan;
  Task task{.sequence = index};
  const bool closing = params.pass == Pass::closing;
  if (plan.halves) {
    task.sequence = index / 2;
    task.half = index % 2;
  } else if (closing || index >= problem.sequences) {
    const int parts = closing ? plan.slices : (plan.slices - 1) * plan.work.map_tasks;
    const auto place = static_cast<unsigned>(closing ? index : index - problem.sequences);
    task.sequence = static_cast<int>(place / parts);
    task.part = static_cast<int>(place % parts);
  }
  prefetch(problem.state_slots, task.sequence);
  task.tokens = problem.tokens_of(task.sequence);
  const SequenceSlots slots = problem.slots_of(task.sequence);
  task.initial_slot = slots.initial;
  task.final_slot = slots.final;
  task.chain = {task.sequence * plan.slices, plan.slices};
  task.first_units = plan.work.units_of(task.tokens.count);
  if (plan.slices > 0) {
    const float units = plan.first_share * static_cast<float>(task.first_units);
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): any cut near the share will do
    task.first_units = std::min(static_cast<int>(units + 0.5F), task.first_units);
  }
  if (problem.chunk_states.present()) {
    task.first_entry = static_cast<int>(
        std::min<std::int64_t>(first_chunk_of(problem, task.sequence), problem.chunk_states.slots));
  }
  return task;
}

// Among those of its task.
FOVEAL_DEVICE unsigned block_in_task(const Params& params) {
  return static_cast<unsigned>(arch::block_index()) % params.plan.work.task_blocks;
}

// A block's first call. The later passes find the list complete, since no block lets them start
// before it has seen the list itself.
FOVEAL_DEVICE Task take_task(const Params& params) {
  const Plan& plan = params.plan;
  const bool closing = params.pass == Pass::closing;
  if (plan.tasks != nullptr && !closing) arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const auto index =
      static_cast<int>(static_cast<unsigned>(arch::block_index()) / plan.work.task_blocks);
  if (plan.tasks == nullptr) return equal_task(params, index);
  return plan.tasks[closing ? plan.opening_tasks + index : index];
}

// A launch must not end before the one that it overlaps, and for that one block's wait is enough.
FOVEAL_DEVICE void end_after_previous_kernel() {
  if (arch::block_index() == 0) arch::wait_for_previous_kernel();
}

// A run's tokens, which the walk takes backwards if `Reverse`.
template <bool Reverse>
struct Run {
  TokenRange tokens{};

  [[nodiscard]] FOVEAL_DEVICE int chunks() const { return ceil_div(tokens.count, kChunkTokens); }

  // In the order of the tokens, of the chunk that the walk takes at `step`.
  [[nodiscard]] FOVEAL_DEVICE int chunk_at(int step) const {
    return Reverse ? chunks() - 1 - step : step;
  }

  [[nodiscard]] FOVEAL_DEVICE TokenRange tokens_at(int step) const {
    const int before = chunk_at(step) * kChunkTokens;
    return {tokens.first + before, std::min(tokens.count - before, int{kChunkTokens})};
  }
};

template <bool Reverse>
struct Item : Run<Reverse> {
  int sequence = 0;
  int head = 0;
  bool maps = false;  // it finds F or Z, and not the output
  int first_row = 0;
  int values = 0;       // rows of the state, or of Z
  int transitions = 0;  // rows of F

  int first_record = 0;  // that has any of the tokens
  int first_entry = 0;   // the same in chunk_states
  // Where the walk finds its state and leaves it: in `starts`, except at the sequence's two ends.
  int start_slot = kNoSlot;
  int end_slot = kNoSlot;
  bool ends_sequence = false;

  FOVEAL_DEVICE Item(const Params& params, const Task& task) : sequence(task.sequence) {
    const DeltaProblem& problem = params.problem;
    const Work& work = params.plan.work;
    // Heads go fastest: they read neighbouring memory.
    const unsigned block = block_in_task(params);
    head = static_cast<int>(block % problem.value_heads);
    first_row = static_cast<int>(block / problem.value_heads) * kBlockValues;
    maps = params.pass == Pass::opening && task.part != Task::kFirstRun;
    const int slice = maps ? task.part / work.map_tasks : task.part;
    choose_rows(problem, maps ? task.part % work.map_tasks : 0, maps && work.map_tasks == 1);
    if (task.half != Task::kAllRows) {
      first_row += task.half * kHalfValues;
      values = std::clamp(values - task.half * kHalfValues, 0, int{kHalfValues});
    }
    choose_tokens(problem, work, task, slice);

    const int slot = task.chain.first_slot + slice;
    const bool closing = params.pass == Pass::closing;
    start_slot = closing ? slot : task.initial_slot;
    if (!closing) end_slot = slot + 1;
    ends_sequence = slice + 1 == task.chain.slices;
    if (ends_sequence) end_slot = task.final_slot;
  }

  [[nodiscard]] FOVEAL_DEVICE bool idle() const { return sequence < 0 || rows() == 0; }
  [[nodiscard]] FOVEAL_DEVICE int rows() const { return std::max(values, transitions); }
  [[nodiscard]] FOVEAL_DEVICE bool has_queries() const { return Reverse || !maps; }

 private:
  // A map's first task has Z. F is in the same blocks if they are `paired`, or in the later tasks.
  FOVEAL_DEVICE void choose_rows(const DeltaProblem& problem, int map_task, bool paired) {
    const auto rows_of = [&](int all) { return std::clamp(all - first_row, 0, int{kBlockValues}); };
    if (map_task > 0) first_row += (map_task - 1) * value_blocks(problem) * kBlockValues;
    if (map_task == 0) values = rows_of(problem.value_dim);
    if (map_task > 0 || paired) transitions = rows_of(problem.key_dim);
  }

  FOVEAL_DEVICE void choose_tokens(const DeltaProblem& problem, const Work& work, const Task& task,
                                   int slice) {
    const int units = work.units_of(task.tokens.count);
    int begin = 0;
    int end = task.first_units;
    if (slice != Task::kFirstRun) {
      const auto rest = static_cast<unsigned>(units - task.first_units);
      const auto each = static_cast<int>(rest / task.chain.slices);
      const auto longer = static_cast<int>(rest % task.chain.slices);
      begin = task.first_units + slice * each + std::min(slice, longer);
      end = begin + each + (slice < longer ? 1 : 0);
    }
    const auto token = [&](int unit) {
      return unit == units ? task.tokens.count : unit * work.unit_tokens;
    };
    const int before = token(Reverse ? units - end : begin);
    this->tokens = {task.tokens.first + before, token(Reverse ? units - begin : end) - before};
    const int records = before / kDeltaChunkTokens;
    first_record =
        static_cast<int>(foveal::first_record(problem, sequence, task.tokens.first)) + records;
    first_entry = task.first_entry + records;
  }
};

}  // namespace foveal::gpu::delta::chunked
