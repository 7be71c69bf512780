// The audit of the delta rule's offsets and slots.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/delta_sequences.cuh"

namespace foveal::gpu::audit {

// Finding a slot that is named twice takes quadratic time, which would show in longer lists.
inline constexpr int kMostComparedStateSlots = 8192;

// How many warps the audit can use.
constexpr int warps_for(const DeltaProblem& problem) {
  const std::int64_t slots = std::int64_t{problem.sequences} * (std::int64_t{problem.steps} + 1);
  return static_cast<int>(std::clamp<std::int64_t>(slots, 1, int{kMostComparedStateSlots}));
}

// Negative for padding.
FOVEAL_DEVICE std::int64_t start_slot(const DeltaProblem& problem, int sequence) {
  if (problem.accepted_tokens.present()) {
    const std::int64_t accepted = problem.accepted_tokens[sequence];
    return accepted >= 1 && accepted <= problem.steps ? problem.listed_slot(sequence, accepted - 1)
                                                      : std::int64_t{kNoSlot};
  }
  return problem.state_slots.present() ? problem.state_slots[sequence] : sequence;
}

FOVEAL_DEVICE void check_sequence(const DeltaProblem& problem, const Log& log, int sequence) {
  const std::int64_t start = start_slot(problem, sequence);
  if (problem.accepted_tokens.present()) {
    log.record_if(problem.accepted_tokens[sequence] > problem.steps, Fault::accepted_tokens);
    log.record_if(start >= problem.initial_state.slots, Fault::step_slots);
  } else if (problem.state_slots.present()) {
    log.record_if(start >= std::max(problem.initial_state.slots, problem.final_state.slots),
                  Fault::state_slots);
  }
  if (!problem.wants_step_states || start < 0) return;
  const int tokens = problem.tokens_of(sequence).count;
  log.record_if(tokens > problem.steps, Fault::few_steps);
#pragma unroll 1
  for (int step = 0; step < std::min(tokens, problem.steps); ++step) {
    log.record_if(problem.listed_slot(sequence, step) >= problem.step_states.slots,
                  Fault::step_slots);
  }
}

// A slot that one sequence saves a step in, and another saves one in or starts from. The list has
// each sequence's start if that is in the same pool, and then each one's steps.
FOVEAL_DEVICE bool finds_shared_step(const DeltaProblem& problem, const Team& team) {
  const int starts = problem.step_states.data == problem.initial_state.data ? problem.sequences : 0;
  const auto sequence_of = [&](int place) {
    return place < starts ? place : (place - starts) / problem.steps;
  };
  const auto step_of = [&](int place) { return (place - starts) % problem.steps; };
  const auto is_written = [&](int place) {
    return place >= starts && start_slot(problem, sequence_of(place)) >= 0 &&
           step_of(place) < problem.tokens_of(sequence_of(place)).count;
  };
  return finds_repeat(
      team, starts + problem.sequences * problem.steps,
      [&](int place) {
        return place < starts ? start_slot(problem, place)
                              : problem.listed_slot(sequence_of(place), step_of(place));
      },
      [&](int first, int second) {
        return sequence_of(first) != sequence_of(second) && is_written(second) &&
               (first < starts || is_written(first));
      });
}

// Without `SavesStates`, the call has neither chunk_states nor step_states.
template <bool SavesStates = true>
FOVEAL_DEVICE void check(const DeltaProblem& problem, const Log& log, const Team& team) {
  const int sequences = problem.sequences;
  team.each_to_a_thread(sequences + 1, [&](int index) {
    if (problem.packed()) {
      log.record_if(is_bad_offset(problem.cu_seqlens, index, sequences, problem.tokens),
                    Fault::cu_seqlens);
    }
    if (index < sequences) check_sequence(problem, log, index);
  });
  if (problem.state_slots.present() && problem.final_state.present() &&
      sequences <= kMostComparedStateSlots) {
    log.record_if(finds_repeat(team, sequences, problem.state_slots), Fault::repeated_state_slots);
  }
  if constexpr (SavesStates) {
    if (problem.wants_chunk_states && team.warp == team.warps - 1) {
      log.record_if(first_chunk_of(problem, sequences) > problem.chunk_states.slots,
                    Fault::few_chunk_states);
    }
    if (problem.wants_step_states && problem.steps > 0 &&
        std::int64_t{sequences} * problem.steps <= kMostComparedStateSlots) {
      log.record_if(finds_shared_step(problem, team), Fault::repeated_step_slots);
    }
  }
}

}  // namespace foveal::gpu::audit
