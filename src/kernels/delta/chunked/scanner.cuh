// A state warp: carries 16 rows of the state through the chunks, in its accumulator.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/delta_rule.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/state_rows.cuh"
#include "kernels/delta/chunked/storage.cuh"
#include "kernels/delta/sequences.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class Shared>
class Scanner {
 public:
  FOVEAL_DEVICE Scanner(const Params& params, Shared& shared, const Item& item, int warp)
      : params_(params), problem_(params.problem), shared_(shared), item_(item), warp_(warp) {
    const int lane = tile::lane_index();
    auto& values = shared.tiles[0].values;
    const auto own =
        values.chunk(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2) - values.chunk(0, 0);
    values_chunk_ = arch::shuffle(static_cast<int>(own), lane);
    row_lane_ = arch::shuffle(lane % tile::kRowLanes, lane);
  }

  FOVEAL_DEVICE void run() {
    const Cut& cut = params_.cut;
    const SequenceSlots slots = problem_.slots_of(item_.sequence);
    // Of the state before this block's first piece, if that is a later piece.
    const int start_slot =
        item_.sequence * cut.later_pieces() + item_.first_piece - cut.segment_pieces;
    if (item_.finds_transition) {
      rows().set_identity(state_);
    } else if (item_.has_output) {
      const bool resumes = item_.first_piece > 0;
      if (resumes) arch::wait_for_previous_kernel();  // the preparers need not
      const int slot = resumes ? start_slot : slots.initial;
      if (slot != kNoSlot)
        rows().load(state_, resumes ? params_.starts : problem_.initial_state, slot);
    }

    const bool opening = params_.pass == Pass::opening;
    const StatePool& scratch = item_.finds_transition ? params_.transitions : params_.starts;
    for (int piece = 0; piece < item_.pieces; ++piece) {
      scan(piece * item_.piece_chunks, std::min((piece + 1) * item_.piece_chunks, item_.chunks()));
      const int done = item_.first_piece + piece + 1;
      int slot = done == cut.pieces() ? slots.final : kNoSlot;
      if (opening && done >= cut.segment_pieces) slot = start_slot + piece + 1;
      if (slot != kNoSlot) rows().store(state_, opening ? scratch : problem_.final_state, slot);
    }
  }

 private:
  using T = typename Shared::Element;
  using Tokens = tile::Operand<BFloat16, kChunkTokens>;
  static constexpr int kKeyDim = Shared::kKeyDim;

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
      for (; chunk < stop; ++chunk) advance(cursor_.take());
    }
  }

  // Everything here has the state's rows as its rows, and tokens or keys as its columns.
  FOVEAL_DEVICE void advance(tile::RingCursor<kSlots> at) {
    auto& tiles = shared_.tiles[at.slot];
    auto& factors = shared_.factors[at.slot];
    shared_.ring.wait_full(at);
    void* const own_values = tiles.values.chunk(0, 0) + values_chunk_;
    Tokens values{};
    if (!item_.finds_transition) arch::load_transposed_matrices(values.steps[0], own_values);
    tile::convert<T, BFloat16>(values.steps[0]);
    tile::Operand<BFloat16, kKeyDim> rounded_state;
    rounded_state.round(state_);
    tile::pin<0, kKeyDim / 16>(rounded_state);
    tile::pin<0, 1>(values);

    tile::Accumulator<2 * kChunkTokens> recalled;  // by the queries, then by -W
    TokenMatrix updates;
    arch::wgmma_fence();
    tile::multiply_transposed(recalled, rounded_state, tiles.readers);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      arch::wgmma<BFloat16, kChunkTokens, arch::Major::mn>(
          updates.values, values.steps[0],
          tile::unswizzled_descriptor(&factors.transform[0][part * kChunkTokens], 128,
                                      sizeof(factors.transform[0])),
          part > 0);
    }
    arch::wgmma_commit();
    decay_state(factors);
    const Four query_scale = factors.query_scale.by_lane[row_lane_];
    const Four update_scale = factors.update_scale.by_lane[row_lane_];

    tile::await_product<0>(recalled);
    tile::pin(updates);
    TokenMatrix output;
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i) {
      output.values[i] = recalled.values[i];
      updates.values[i] += recalled.values[TokenMatrix::kValues + i];
    }
    output.scale_columns(0, query_scale.elements);
    Tokens reads = rounded(updates);
    if constexpr (!Shared::kPerChannel) updates.scale_columns(0, update_scale.elements);
    Tokens writes = rounded(updates);
    tile::pin(state_);
    tile::pin(output);
    tile::pin<0, 1>(reads);
    tile::pin<0, 1>(writes);

    arch::wgmma_fence();
    arch::wgmma<BFloat16, kChunkTokens, arch::Major::k>(
        output.values, reads.steps[0],
        tile::unswizzled_descriptor(&factors.scores, sizeof(factors.scores[0]), 128), true);
    arch::wgmma_commit();
    tile::multiply<0, 1>(state_, writes, tiles.end_keys[0], true);
    if constexpr (Shared::kPerChannel)
      tile::multiply<0, 1>(state_, writes, tiles.end_keys[1], true);
    arch::wgmma_commit();

    tile::await_product<1>(output);
    tile::Operand<T, kChunkTokens> rounded_output;
    rounded_output.round(output);
    arch::store_transposed_matrices(own_values, rounded_output.steps[0]);
    arch::fence_async_proxy();
    tile::await_product<0>(state_);
    shared_.ring.release(at);
  }

  FOVEAL_DEVICE void decay_state(typename Shared::Factors& factors) {
    if constexpr (Shared::kPerChannel) {
#pragma unroll
      for (int step = 0; step < kKeyDim / 16; ++step) {
        const Four decay = factors.decay[step].by_lane[row_lane_];
        state_.scale_columns(step, decay.elements);
      }
    } else {
      const float decay = factors.decay[0].at(0);
      state_.scale_rows({decay, decay});
    }
  }

  const Params& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
  const Item& item_;
  int warp_;
  // Within a slot. A shuffle hides their origin, or ptxas would derive them anew for every chunk,
  // from a special register that is slow to read.
  int values_chunk_;
  int row_lane_;
  tile::RingCursor<kSlots> cursor_;
  tile::Accumulator<kKeyDim> state_{};
};

}  // namespace foveal::gpu::delta::chunked
