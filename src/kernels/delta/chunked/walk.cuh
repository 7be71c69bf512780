// A state warp: carries 16 rows of the state through a run's chunks, in its accumulator.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "foveal/tensor.h"
#include "kernels/common/delta_sequences.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/scanner.cuh"
#include "kernels/delta/chunked/state_rows.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

// Threads 0 to kBlockValues of some role call it.
template <bool Reverse>
FOVEAL_DEVICE void clear_unowned_output(const Params& params, const Item<Reverse>& item,
                                        int thread) {
  const DeltaProblem& problem = params.problem;
  if (!Reverse && params.pass == Pass::opening && thread < item.values) {
    clear_unowned_rows(problem, item.head, item.first_row + thread, item.sequence,
                       problem.sequences);
  }
}

template <class Shared, class Unit, bool Reverse>
class Walk {
 public:
  FOVEAL_DEVICE Walk(const Params& params, Shared& shared, const Item<Reverse>& item, int warp)
      : params_(params),
        problem_(params.problem),
        item_(item),
        first_row_(item.first_row + warp * tile::kWarpRows),
        scanner_(shared, Unit(problem_, shared, item, warp), problem_.v.dtype == DType::float16) {}

  // From the true state, with the output and whatever the call saves.
  FOVEAL_DEVICE void run() {
    State<Shared> state{};
    if (params_.pass == Pass::closing) {
      arch::wait_for_previous_kernel();  // the preparers need not
      rows().load(state, params_.starts, item_.start_slot);
    } else if (item_.start_slot != kNoSlot) {
      rows().load(state, problem_.initial_state, item_.start_slot);
    }
    Unit::hold(state);  // or the compiler carries it as integers, and copies it at every step

    const int chunks = item_.chunks();
    std::uint32_t* updates = nullptr;
    // One place stores to every pool, since that takes much code.
#pragma unroll 1
    for (int step = 0, pause = params_.saves() ? 0 : chunks;; ++step) {
      if (step == pause) [[unlikely]] {
        const bool done = step == chunks;
        if (done && !item_.ends_sequence) {
          if (item_.end_slot != kNoSlot) rows().store(state, params_.starts, item_.end_slot);
          return;
        }
        const int chunk = item_.chunk_at(step);
        const int record = chunk / kRecordChunks;
        const int slot =
            done ? item_.end_slot
                 : problem_.chunk_states.slot_or_none(std::int64_t{item_.first_entry} + record);
        if (slot != kNoSlot)
          rows().store(state, done ? problem_.final_state : problem_.chunk_states, slot);
        if (done) return;
        updates = save(state, item_.first_record + record);
        pause = std::min(step + (Reverse ? chunk % kRecordChunks + 1 : kRecordChunks), chunks);
      }
      scanner_.advance(state, updates);
      if (updates != nullptr) updates += kSquareWords;
    }
  }

  // Finds Z from a state of zeros, or F from the identity, or with a `Count` of 2 both.
  template <int Count>
  FOVEAL_DEVICE void map() {
    State<Shared> states[Count]{};
    State<Shared>& transition = states[Count - 1];
    if (item_.transitions > 0) rows().set_identity(transition);
#pragma unroll 1
    for (int step = 0; step < item_.chunks(); ++step) scanner_.map(states);
    rows().store(states[0], params_.starts, item_.end_slot);
    if (item_.transitions == 0) return;
    store_squares(transition, params_.transitions[0], item_.end_slot, item_.head, first_row_);
    store_squares<true>(transition, params_.transitions[1], item_.end_slot, item_.head, first_row_);
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE StateRows rows() const {
    return {item_.head, first_row_, item_.first_row + item_.values, problem_.key_dim};
  }

  // Returns where this lane's updates go, if anywhere.
  FOVEAL_DEVICE std::uint32_t* save(const State<Shared>& state, int record) const {
    const auto& [states, updates] = params_.saved;
    if (!states.present()) return nullptr;
    store_squares(state, states, record, item_.head, first_row_);
    const int row = first_row_ / kSquareSide;
    if (Reverse || row >= updates.rows) return nullptr;
    return updates.at(record, item_.head, row)->words + tile::lane_index();
  }

  const Params& params_;
  const DeltaProblem& problem_;
  const Item<Reverse>& item_;
  int first_row_;
  Scanner<Shared, Unit, Reverse> scanner_;
};

}  // namespace foveal::gpu::delta::chunked
