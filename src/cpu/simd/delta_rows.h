// The delta rule for some rows of one head's state. Tokens are prepared a few at a time, and each
// panel of the state then runs through them.
#pragma once

#include "core/delta_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/delta_panel.h"
#include "cpu/simd/delta_tokens.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

class DeltaKernel {
 public:
  void run(const DeltaProblem& problem, const DeltaTask& task) {
    const DeltaSequence& sequence = task.sequence;
    const int length = sequence.tokens.count;
    const int group_tokens = sequence.step_slots != nullptr ? 1 : kGroupTokens;
    const DeltaTokenReader reader(problem, task);

    // An empty sequence makes one pass too, which carries its state across.
    for (int first = 0; first == 0 || first < length; first += group_tokens) {
      const int count = smaller(group_tokens, length - first);
      reader.read_run(first, count, tokens_);
      for (int row = 0; row < task.row_count; row += StatePanel::kRows) {
        // A single group needs only one panel at a time, which then stays in the cache.
        StatePanel& panel = panels_[length <= group_tokens ? 0 : row / StatePanel::kRows];
        if (first == 0) {
          panel.load_from(problem.initial_state, sequence.slots.initial,
                          panel_of(problem, task, row));
        }
        if (count > 0) run_group(problem, sequence, panel, first, count);
        if (first + count == length) panel.store_to(problem.final_state, sequence.slots.final);
      }
    }
  }

 private:
  static constexpr int kGroupTokens = 32;
  static_assert(kDeltaChunkTokens % kGroupTokens == 0);

  void run_group(const DeltaProblem& problem, const DeltaSequence& sequence, StatePanel& panel,
                 int first, int count) const {
    if (first % kDeltaChunkTokens == 0) {
      panel.store_to(problem.chunk_states, sequence.first_chunk + first / kDeltaChunkTokens);
    }
    const PanelShape& shape = panel.shape();
    const Rows& out = problem.out;
    const std::int64_t first_output =
        offset_of(out.strides, {sequence.batch, sequence.tokens.first + first, shape.head}) +
        shape.first_row;
    with_typed(out.data, out.dtype, [&](auto* data) {
      panel.advance(tokens_, count, [&](int index, int vector, Floats output, Floats /*residual*/) {
        store_some(data + first_output + index * out.strides.token + vector * kLanes, 1,
                   shape.rows - vector * kLanes, output);
      });
    });
    if (sequence.step_slots != nullptr && first < problem.steps) {
      panel.store_to(problem.step_states, sequence.step_slots[first]);
    }
  }

  DeltaToken tokens_[kGroupTokens];
  StatePanel panels_[kMaxDeltaHeadSize / StatePanel::kRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
