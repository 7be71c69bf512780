// A state warp: carries 16 rows of the state through the chunks, in its accumulator.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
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
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class Shared>
class Scanner {
 public:
  FOVEAL_DEVICE Scanner(const Params& params, Shared& shared, const Item& item, int warp)
      : params_(params), problem_(params.problem), shared_(shared), item_(item), warp_(warp) {}

  FOVEAL_DEVICE void run() {
    const SequenceSlots slots = problem_.slots_of(item_.sequence);
    const int segment_slot = item_.sequence * (params_.segments - 1) + item_.segment;
    if (item_.finds_transition) {
      rows().set_identity(state_);
    } else if (item_.has_output) {
      const bool resumes = item_.segment > 0;
      const int slot = resumes ? segment_slot - 1 : slots.initial;
      if (slot != kNoSlot)
        rows().load(state_, resumes ? params_.ends : problem_.initial_state, slot);
    }

    const bool saves_chunks = item_.has_output && problem_.chunk_states.present();
    std::int64_t entry = saves_chunks ? first_chunk_of(problem_, item_.sequence) +
                                            item_.tokens_before / kDeltaChunkTokens
                                      : 0;
    const StatePool& end_pool = params_.pass != Pass::whole && item_.segment + 1 < params_.segments
                                    ? (item_.finds_transition ? params_.transitions : params_.ends)
                                    : problem_.final_state;
    int end_slot = item_.segment + 1 == params_.segments ? slots.final : kNoSlot;
    if (params_.pass == Pass::opening) end_slot = segment_slot;

    // The state is stored from one place, which keeps that long code single.
    tile::RingCursor<kSlots> cursor;
    int chunks_left = item_.chunks();
    while (true) {
      const bool ended = chunks_left == 0;
      int slot = ended ? end_slot : kNoSlot;
      if (!ended && saves_chunks) slot = problem_.chunk_states.slot_or_none(entry++);
      if (slot != kNoSlot) rows().store(state_, ended ? end_pool : problem_.chunk_states, slot);
      if (ended) return;
      const int chunks =
          saves_chunks ? std::min(chunks_left, kDeltaChunkTokens / kChunkTokens) : chunks_left;
      chunks_left -= chunks;
#pragma unroll 1
      for (int i = 0; i < chunks; ++i) advance(cursor.take());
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

  // Everything here has the state's rows as its rows, and tokens or keys as its columns.
  FOVEAL_DEVICE void advance(tile::RingCursor<kSlots> at) {
    auto& tiles = shared_.tiles[at.slot];
    auto& factors = shared_.factors[at.slot];
    const int lane = tile::lane_index();
    tile::Operand<BFloat16, kKeyDim> rounded_state;
    rounded_state.round(state_);
    tile::pin<0, kKeyDim / 16>(rounded_state);
    shared_.ring.wait_full(at);

    tile::Accumulator<2 * kChunkTokens> recalled;  // by the queries, then by the keys
    arch::wgmma_fence();
    tile::multiply_transposed(recalled, rounded_state, tiles.queries_keys);
    arch::wgmma_commit();

    void* const own_values = tiles.values.chunk(lane % 8 + lane / 16 * 8, 2 * warp_ + lane / 8 % 2);
    Fragment transform[2];
    arch::load_transposed_matrices(transform[0], &factors.transform[0][lane]);
    arch::load_transposed_matrices(transform[1], &factors.transform[1][lane]);
    Fragment values = {};
    if (!item_.finds_transition) arch::load_transposed_matrices(values, own_values);
    tile::convert<T, BFloat16>(values);
    TokenMatrix updates{};
    add_transformed(updates, values, transform);
    decay_state(factors);
    const Four key_scale = factors.key_scale.own();
    const Four update_scale = factors.update_scale.own();

    tile::await_product<0>(recalled);
    Tokens operand;
    operand.round(scaled_half(recalled, 1, key_scale));
    add_transformed(updates, operand.steps[0], transform);
    operand.round(updates);

    Tokens writes = operand;
    if constexpr (!Shared::kPerChannel) {
      updates.scale_columns(0, update_scale.elements);
      writes.round(updates);
    }
    tile::pin(state_);
    tile::pin<0, 1>(writes);
    arch::wgmma_fence();
    if constexpr (Shared::kPerChannel) {
      tile::multiply<0, 1>(state_, writes, tiles.end_keys[0], true);
      tile::multiply<0, 1>(state_, writes, tiles.end_keys[1], true);
    } else {
      arch::wgmma<BFloat16, kKeyDim, arch::Major::mn>(state_.values, writes.steps[0],
                                                      tiles.queries_keys.row_step(1), true);
    }
    arch::wgmma_commit();

    if (item_.has_output) {
      write_output(own_values, scaled_half(recalled, 0, factors.query_scale.own()), operand,
                   arch::load_shared(&factors.scores[lane]));
    }
    tile::await_product<0>(state_);
    shared_.ring.release(at);
  }

  FOVEAL_DEVICE static TokenMatrix scaled_half(const tile::Accumulator<2 * kChunkTokens>& recalled,
                                               int half, const Four& scale) {
    TokenMatrix part;
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i)
      part.values[i] = recalled.values[half * TokenMatrix::kValues + i];
    part.scale_columns(0, scale.elements);
    return part;
  }

  // sum += tokens * T^T
  FOVEAL_DEVICE static void add_transformed(TokenMatrix& sum, const Fragment& tokens,
                                            const Fragment (&transform)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      arch::mma<BFloat16>(sum.values + i % 2 * 4, tokens, transform[i % 2][i / 2 * 2],
                          transform[i % 2][i / 2 * 2 + 1]);
    }
  }

  FOVEAL_DEVICE void decay_state(typename Shared::Factors& factors) {
    if constexpr (Shared::kPerChannel) {
#pragma unroll
      for (int step = 0; step < kKeyDim / 16; ++step) {
        const Four decay = factors.decay[step].own();
        state_.scale_columns(step, decay.elements);
      }
    } else {
      const float decay = factors.decay[0].at(0);
      state_.scale_rows({decay, decay});
    }
  }

  FOVEAL_DEVICE static void write_output(void* address, TokenMatrix output, const Tokens& updates,
                                         const arch::Bytes16& scores) {
    add_products<BFloat16>(output, updates.steps[0], scores.words);
    tile::Operand<T, kChunkTokens> rounded;
    rounded.round(output);
    arch::store_transposed_matrices(address, rounded.steps[0]);
    arch::fence_async_proxy();
  }

  const Params& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
  const Item& item_;
  int warp_;
  tile::Accumulator<kKeyDim> state_{};
};

}  // namespace foveal::gpu::delta::chunked
