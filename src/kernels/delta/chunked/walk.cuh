// A state warp: carries 16 rows of the state through the chunks, in its accumulator.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "foveal/delta_rule.h"
#include "kernels/common/delta_sequences.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/state_rows.cuh"
#include "kernels/delta/chunked/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class Shared>
using State = tile::Accumulator<Shared::kKeyDim>;

// `row_lane` is this lane's place among those that share its rows.
template <class Shared>
FOVEAL_DEVICE void decay_state(State<Shared>& state, typename Shared::Factors& factors,
                               int row_lane) {
  if constexpr (Shared::kPerChannel) {
#pragma unroll
    for (int step = 0; step < Shared::kKeyDim / 16; ++step) {
      const Four decay = factors.decay[step].by_lane[row_lane];
      state.scale_columns(step, decay.elements);
    }
  } else {
    const float decay = factors.decay[0].at(0);
    state.scale_rows({decay, decay});
  }
}

// Every thread of the state warps calls it.
FOVEAL_DEVICE void clear_unowned_output(const DeltaProblem& problem, const Item& item) {
  if (item.first_slice == 0 && arch::thread_index() < item.values) {
    clear_unowned_rows(problem, item.head, item.first_value + arch::thread_index(), item.sequence,
                       problem.sequences);
  }
}

// Loads and saves the states. Each call of the Scanner's `advance` takes the next chunk.
template <class Shared, class Scanner>
class Walk {
 public:
  FOVEAL_DEVICE Walk(const Params& params, const Item& item, int warp, const Scanner& scanner)
      : params_(params), problem_(params.problem), item_(item), warp_(warp), scanner_(scanner) {}

  FOVEAL_DEVICE void run() {
    const Cut& cut = params_.cut;
    const SequenceSlots slots = problem_.slots_of(item_.sequence);
    // Of the state before this block's first slice, if that is a later slice.
    const int start_slot =
        item_.sequence * cut.later_slices() + item_.first_slice - cut.segment_slices;
    if (item_.finds_transition) {
      rows().set_identity(state_);
    } else if (item_.has_output) {
      const bool resumes = item_.first_slice > 0;
      if (resumes) arch::wait_for_previous_kernel();  // the preparers need not
      const int slot = resumes ? start_slot : slots.initial;
      if (slot != kNoSlot)
        rows().load(state_, resumes ? params_.starts : problem_.initial_state, slot);
    }

    const bool opening = params_.pass == Pass::opening;
    const StatePool& scratch = item_.finds_transition ? params_.transitions : params_.starts;
    for (int slice = 0; slice < item_.slices; ++slice) {
      scan(slice * item_.slice_chunks, std::min((slice + 1) * item_.slice_chunks, item_.chunks()));
      const int done = item_.first_slice + slice + 1;
      int slot = done == cut.slices() ? slots.final : kNoSlot;
      if (opening && done >= cut.segment_slices) slot = start_slot + slice + 1;
      if (slot != kNoSlot) rows().store(state_, opening ? scratch : problem_.final_state, slot);
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE StateRows rows() const {
    return {item_.head, item_.first_value + warp_ * tile::kWarpRows,
            item_.first_value + item_.values, problem_.key_dim};
  }

  FOVEAL_DEVICE void scan(int chunk, int end) {
    constexpr int kChunksPerEntry = kDeltaChunkTokens / kChunkTokens;
    const bool saves = item_.has_output && problem_.chunk_states.present();
    const std::int64_t first_entry =
        saves ? first_chunk_of(problem_, item_.sequence) + item_.tokens_before / kDeltaChunkTokens
              : 0;
    while (chunk < end) {
      if (saves) {
        const int slot = problem_.chunk_states.slot_or_none(first_entry + chunk / kChunksPerEntry);
        if (slot != kNoSlot) rows().store(state_, problem_.chunk_states, slot);
      }
      const int stop = saves ? std::min(chunk + kChunksPerEntry, end) : end;
#pragma unroll 1
      for (; chunk < stop; ++chunk) scanner_.advance(state_);
    }
  }

  const Params& params_;
  const DeltaProblem& problem_;
  const Item& item_;
  int warp_;
  Scanner scanner_;
  State<Shared> state_{};
};

}  // namespace foveal::gpu::delta::chunked
