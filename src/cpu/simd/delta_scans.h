// The two scans of core/delta_scans.h, for some rows of one head's state.
#pragma once

#include <cstdint>

#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "cpu/kernels.h"
#include "cpu/simd/delta_panel.h"
#include "cpu/simd/delta_tokens.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

class DeltaScansKernel {
 public:
  void run(const DeltaBackwardProblem& problem, const DeltaScans& scans, const DeltaTask& task) {
    const DeltaProblem& forward = problem.forward;
    const DeltaSequence& sequence = task.sequence;
    const int groups = (sequence.tokens.count + kGroupTokens - 1) / kGroupTokens;

    start(forward, task, forward.initial_state, sequence.slots.initial);
    for (int group = 0; group < groups; ++group) {
      const int first = group * kGroupTokens;
      for_each_panel(forward, task, first, [&](StatePanel& panel, int count) {
        panel.store_to(scans.states, checkpoint_before(sequence, first));
        panel.advance(tokens_, count, [&](int index, int vector, Floats, Floats residual) {
          write_rows(scans.residuals, sequence, panel.shape(), first + index, vector, residual);
        });
      });
    }

    DeltaProblem mirrored = forward;
    mirrored.v = problem.d_out;
    start(forward, task, problem.d_final_state, sequence.slots.final);
    for (int group = groups - 1; group >= 0; --group) {
      const int first = group * kGroupTokens;
      for_each_panel(mirrored, task, first, [&](StatePanel& panel, int count) {
        panel.retreat(tokens_, count, [&](int index, int vector, Floats d_update) {
          write_rows(scans.d_updates, sequence, panel.shape(), first + index, vector, d_update);
        });
        panel.store_to(scans.d_states, checkpoint_before(sequence, first));
      });
    }
    for (int row = 0; row < task.row_count; row += StatePanel::kRows) {
      panels_[row / StatePanel::kRows].store_to(problem.d_initial_state, sequence.slots.final);
    }
  }

 private:
  static constexpr int kGroupTokens = 32;
  static_assert(kDeltaChunkTokens % kGroupTokens == 0);

  static std::int64_t checkpoint_before(const DeltaSequence& sequence, int index) {
    if (index == 0 || index % kDeltaChunkTokens != 0) return kNoSlot;
    return sequence.first_chunk + index / kDeltaChunkTokens - 1;
  }

  static void write_rows(const Rows& rows, const DeltaSequence& sequence, const PanelShape& shape,
                         int index, int vector, Floats values) {
    const RowIndex row{sequence.batch, sequence.tokens.first + index, shape.head};
    float* const first = static_cast<float*>(rows.data) + offset_of(rows.strides, row);
    store_some(first + shape.first_row + vector * kLanes, 1, shape.rows - vector * kLanes, values);
  }

  void start(const DeltaProblem& problem, const DeltaTask& task, const StatePool& pool, int slot) {
    for (int row = 0; row < task.row_count; row += StatePanel::kRows) {
      panels_[row / StatePanel::kRows].load_from(pool, pool.slots > 0 ? slot : kNoSlot,
                                                 panel_of(problem, task, row));
    }
  }

  // Reads the group of tokens from `first`, and calls `function(panel, count)`.
  template <class Function>
  FOVEAL_INLINE void for_each_panel(const DeltaProblem& problem, const DeltaTask& task, int first,
                                    Function function) {
    const int count = smaller(kGroupTokens, task.sequence.tokens.count - first);
    DeltaTokenReader(problem, task).read_run(first, count, tokens_);
    for (int row = 0; row < task.row_count; row += StatePanel::kRows) {
      function(panels_[row / StatePanel::kRows], count);
    }
  }

  DeltaToken tokens_[kGroupTokens];
  StatePanel panels_[kMaxDeltaHeadSize / StatePanel::kRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
