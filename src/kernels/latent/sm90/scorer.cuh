// The second warpgroup keeps the queries in registers, and turns each step's keys into weights.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/latent/rows.cuh"
#include "kernels/latent/sm90/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/operands.cuh"
#include "tile/products.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm90 {

template <class T, bool HasRope>
class Scorer {
 public:
  FOVEAL_DEVICE void run(const Params& params, Storage& shared) {
    for (tile::RingCursor<2> notes;;) {
      const auto at = notes.take();
      shared.note_ring.wait_full(at);
      const PieceNote& note = shared.notes[at.slot];
      if (note.piece.request < 0) return;
      attend(params, shared, note);
      shared.note_ring.release(at);
    }
  }

 private:
  using Scores = tile::Accumulator<kStepKeys>;
  using Queries = tile::Operand<T, kHeldChannels>;
  static constexpr int kRestSteps =
      (kLatentChannels + (HasRope ? kRopeChannels : 0) - kHeldChannels) / 16;

  // The reference follows a row's largest logit only after this rise, so that the values are rarely
  // rescaled.
  static constexpr float kSlack = 6;

  FOVEAL_DEVICE static int first_row() {
    return arch::thread_index() / tile::kWarpThreads % tile::kWarpgroupWarps * tile::kWarpRows;
  }

  FOVEAL_DEVICE void attend(const Params& params, Storage& shared, const PieceNote& note) {
    Queries q;
    take_queries(shared, q);
    RowState states[tile::kThreadRows] = {{-kInfinity, 0, -kInfinity}, {-kInfinity, 0, -kInfinity}};
    const Span steps = note.piece.steps;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const auto stage = stages_.take();
      shared.stage_ring.wait_full(stage);
      Scores scores;
      multiply(shared, q, shared.stages[stage.slot], scores);
      // Handed over only now, the last weights keep the tensor cores busy during this softmax.
      if (step > steps.begin) hand_over(shared);
      std::uint32_t masks[tile::kThreadRows];
      find_masks(note, step, shared.seen_keys[stage.slot], masks);
      tile::await_product<0>(scores);
      float factors[tile::kThreadRows];
      weigh(scores, params.problem.scale * kLog2E, masks, states, factors);
      store_factors(shared, factors);
      tile::Operand<T, kStepKeys> weights;
      weights.round(scores);
#pragma unroll
      for (int i = 0; i < weights.kSteps; ++i) {
        arch::store_matrices(
            shared.weights.fragment(first_row(), weights_.slot * weights.kSteps + i),
            weights.steps[i]);
      }
      arch::fence_async_proxy();
    }
    if (steps.size() > 0) hand_over(shared);

    float factors[tile::kThreadRows] = {};
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      states[row].sum = tile::sum_over_lanes<tile::kRowLanes>(states[row].sum);
      if (tile::fragment_column() == 0)
        factors[row] =
            store_state(params, note.piece, first_row() + tile::fragment_row(row), states[row]);
    }
    store_factors(shared, factors);
    hand_over(shared);
  }

  FOVEAL_DEVICE void take_queries(Storage& shared, Queries& q) {
    const auto first = stages_.take();
    const auto second = stages_.take();
    shared.stage_ring.wait_full(first);
    shared.stage_ring.wait_full(second);
    Storage::Stage& stage = shared.stages[first_row() < kStepKeys ? first.slot : second.slot];
    const int row = first_row() % kStepKeys;
#pragma unroll
    for (int step = 0; step < Queries::kSteps; ++step)
      arch::load_matrices(q.steps[step], stage.fragment(row, step));
#pragma unroll
    for (int step = 0; step < kRestSteps; ++step) {
      std::uint32_t words[4];
      arch::load_matrices(words, stage.fragment(row, Queries::kSteps + step));
      arch::store_matrices(shared.q_rest.fragment(first_row(), step), words);
    }
    arch::fence_async_proxy();
    arch::named_barrier_sync(kScorerBarrier, tile::kWarpgroupThreads);
    // In the stead of the warps that would release a stage of keys.
    if (tile::lane_index() < kValueWarps / tile::kWarpgroupWarps) {
      arch::arrive(shared.stage_ring.empty[first.slot]);
      arch::arrive(shared.stage_ring.empty[second.slot]);
    }
    arch::sync_warp();
  }

  FOVEAL_DEVICE static void multiply(const Storage& shared, Queries& q, const Storage::Stage& keys,
                                     Scores& scores) {
    using arch::Major;
    tile::pin<0, Queries::kSteps>(q);
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Queries::kSteps; ++step) {
      arch::wgmma<T, kStepKeys, Major::k>(scores.values, q.steps[step], keys.column_step(step),
                                          step > 0);
    }
#pragma unroll
    for (int step = 0; step < kRestSteps; ++step) {
      arch::wgmma<T, kStepKeys, Major::k, Major::k>(scores.values, shared.q_rest.column_step(step),
                                                    keys.column_step(Queries::kSteps + step), true);
    }
    arch::wgmma_commit();
  }

  // A bit for each of the step's keys that a row sees.
  FOVEAL_DEVICE static void find_masks(const PieceNote& note, int step, std::uint32_t seen_keys,
                                       std::uint32_t (&masks)[tile::kThreadRows]) {
    const int first_key = note.piece.first_key(step);
    const auto from = [&](int key) { return arch::shift_left(~0U, std::max(key - first_key, 0)); };
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const Span keys =
          note.rows.keys[note.piece.source_of(step)][first_row() + tile::fragment_row(row)];
      masks[row] = seen_keys & from(keys.begin) & ~from(keys.end);
    }
  }

  FOVEAL_DEVICE static void weigh(Scores& scores, float scale,
                                  const std::uint32_t (&masks)[tile::kThreadRows],
                                  RowState (&states)[tile::kThreadRows],
                                  float (&factors)[tile::kThreadRows]) {
    scores.update([&](float score) { return arch::rounded_product(score, scale); });
    if (arch::any_lane((masks[0] & masks[1]) != ~0U)) {
#pragma unroll
      for (int i = 0; i < Scores::kValues; ++i) {
        const std::uint32_t mask = masks[i / 2 % 2] >> tile::fragment_column();
        if ((mask >> (i / 4 * 8 + i % 2) & 1) == 0) scores.values[i] = -kInfinity;
      }
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      RowState& state = states[row];
      state.largest = arch::max(state.largest, scores.row_max(row));
      const bool moves = state.largest - state.reference > kSlack;
      factors[row] = moves ? arch::exp2(state.reference - state.largest) : 1;
      if (moves) state.reference = state.largest;
      const float shift = tile::shift_for(state.reference);
      state.sum *= factors[row];
      scores.update_row(row, [&](float logit) {
        const float weight = arch::exp2(logit - shift);
        state.sum += weight;
        return weight;
      });
    }
  }

  FOVEAL_DEVICE void store_factors(Storage& shared, const float (&factors)[tile::kThreadRows]) {
    shared.weight_ring.wait_empty(weights_);
    if (tile::fragment_column() == 0) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row)
        shared.factors[weights_.slot][first_row() + tile::fragment_row(row)] = factors[row];
    }
    arch::sync_warp();
  }

  FOVEAL_DEVICE void hand_over(Storage& shared) {
    const int slot = weights_.take().slot;
    arch::sync_warp();
    if (arch::elect_one()) arch::arrive(shared.weight_ring.full[slot]);
    arch::sync_warp();
  }

  tile::RingCursor<kStages> stages_;
  tile::RingCursor<2> weights_;
};

}  // namespace foveal::gpu::latent::sm90
