// The audit of the convolution's offsets and slots.
#pragma once

#include "arch/sm80/thread.cuh"
#include "core/short_conv_problem.h"
#include "kernels/common/audit/delta.cuh"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"

namespace foveal::gpu::audit {

FOVEAL_DEVICE void check(const ShortConvProblem& problem, const Log& log, const Team& team) {
  const int sequences = problem.sequences;
  const IndexVector& slots = problem.state_slots;
  if (problem.packed()) {
    const auto is_bad = [&](int index) {
      return is_bad_offset(problem.cu_seqlens, index, sequences, problem.tokens);
    };
    log.record_if(team.finds(0, sequences + 1, is_bad), Fault::cu_seqlens);
  }
  if (!slots.present()) return;
  const auto is_past_end = [&](int index) { return slots[index] >= problem.state_count; };
  log.record_if(team.finds(0, sequences, is_past_end), Fault::state_slots);
  if (problem.final_state.present() && sequences <= kMostComparedStateSlots) {
    log.record_if(finds_repeat(team, sequences, slots), Fault::repeated_state_slots);
  }
}

}  // namespace foveal::gpu::audit
