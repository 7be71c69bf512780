#include "api/delta_indices.h"

#include <cstdint>
#include <vector>

#include "api/index_values.h"
#include "api/state_slots.h"
#include "core/arithmetic.h"
#include "core/fail.h"

namespace foveal::api {
namespace {

void require_chunk_room(const DeltaProblem& problem, std::int64_t chunks) {
  if (chunks <= problem.chunk_states.slots) return;
  fail(ErrorKind::value, "chunk_states has ", problem.chunk_states.slots,
       " states, but must have at least ", chunks, ": one for each chunk of ", kDeltaChunkTokens,
       " tokens of each sequence");
}

void require_step_room(const DeltaProblem& problem, std::int64_t length) {
  if (length <= problem.steps) return;
  fail(ErrorKind::value, "step_slots has ", problem.steps, " steps, but must have at least ",
       length, ": one for each token of a sequence");
}

class IndexCheck {
 public:
  IndexCheck(const DeltaProblem& problem, const DeltaRuleArgs& args, Backend backend,
             const Context& context)
      : problem_(problem),
        args_(args),
        offsets_("cu_seqlens", problem.cu_seqlens, problem.sequences + 1, backend, problem.device,
                 context),
        state_slots_("state_slots", problem.state_slots, problem.sequences, backend, problem.device,
                     context),
        accepted_("accepted_tokens", problem.accepted_tokens, problem.sequences, backend,
                  problem.device, context) {
    for (int step = 0; step < problem.steps && problem.sequences > 0; ++step) {
      IndexVector column = problem.step_slots;
      const std::int64_t offset = step * problem.step_slots_step_stride;
      if (column.narrow != nullptr) column.narrow += offset;
      if (column.wide != nullptr) column.wide += offset;
      column.stride = problem.step_slots_sequence_stride;
      step_columns_.emplace_back("step_slots", column, problem.sequences, backend, problem.device,
                                 context);
    }
  }

  void run() const {
    offsets_.require_offsets(problem_.tokens);
    SlotWriters final_writers("state_slots");
    std::int64_t chunks = 0;
    for (int sequence = 0; sequence < problem_.sequences; ++sequence) {
      chunks += ceil_div<std::int64_t>(length(sequence), kDeltaChunkTokens);
      const std::int64_t slot = start_slot(sequence);
      if (args_.state_slots && args_.final_state && slot >= 0) final_writers.add(slot, sequence);
    }
    if (args_.chunk_states) require_chunk_room(problem_, chunks);
    if (args_.step_states) check_steps();
  }

 private:
  [[nodiscard]] std::int64_t length(int sequence) const {
    return problem_.packed() ? offsets_[sequence + 1] - offsets_[sequence] : problem_.tokens;
  }

  // Negative for padding.
  [[nodiscard]] std::int64_t start_slot(int sequence) const {
    if (args_.accepted_tokens) {
      const std::int64_t accepted = accepted_[sequence];
      if (accepted > problem_.steps) {
        fail(ErrorKind::value, "accepted_tokens[", sequence, "] is ", accepted,
             ", but must be at most ", problem_.steps, ", the number of steps in step_slots");
      }
      if (accepted < 1) return kNoSlot;
      return step_slot(sequence, accepted - 1, "initial_state", problem_.initial_state);
    }
    if (!args_.state_slots) return sequence;
    const int slots = (args_.initial_state ? problem_.initial_state : problem_.final_state).slots;
    return checked_state_slot(state_slots_, sequence, slots);
  }

  [[nodiscard]] std::int64_t step_slot(int sequence, std::int64_t step, const char* pool_name,
                                       const StatePool& pool) const {
    const std::int64_t slot = step_columns_[static_cast<std::size_t>(step)][sequence];
    if (slot >= pool.slots) {
      fail(ErrorKind::value, "step_slots[", sequence, ", ", step, "] is ", slot,
           ", but must be below ", pool.slots, ", the number of slots in ", pool_name,
           ", or negative for none");
    }
    return slot;
  }

  void check_steps() const {
    SlotWriters writers("step_slots");
    for (int sequence = 0; sequence < problem_.sequences; ++sequence) {
      if (start_slot(sequence) < 0) continue;
      require_step_room(problem_, length(sequence));
      for (int step = 0; step < length(sequence); ++step) {
        const std::int64_t slot = step_slot(sequence, step, "step_states", problem_.step_states);
        if (slot >= 0) writers.add(slot, sequence);
      }
    }
    if (problem_.step_states.data != problem_.initial_state.data) return;
    for (int sequence = 0; sequence < problem_.sequences; ++sequence) {
      writers.require_no_other(start_slot(sequence), sequence);
    }
  }

  const DeltaProblem& problem_;
  const DeltaRuleArgs& args_;
  HostIndices offsets_;
  HostIndices state_slots_;
  HostIndices accepted_;
  std::vector<HostIndices> step_columns_;
};

}  // namespace

void check_delta_indices(const DeltaProblem& problem, const DeltaRuleArgs& args, Backend backend,
                         const Context& context) {
  if (!problem.packed()) {
    const std::int64_t chunks = ceil_div(problem.tokens, kDeltaChunkTokens);
    if (args.chunk_states) require_chunk_room(problem, chunks * problem.sequences);
    if (args.step_states) require_step_room(problem, problem.tokens);
  }
  const bool has_indices = args.cu_seqlens || args.state_slots || args.step_slots;
  if (has_indices && checks_index_values(backend)) {
    IndexCheck(problem, args, backend, context).run();
  }
}

}  // namespace foveal::api
