// A warpgroup that owns 64 keys. Its scores are transposed, so that P and dS are left operands.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/results.cuh"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

// Each `start_` function commits one group of products.
template <class T, int HeadDim, bool General, bool FindsKeys = true, bool FindsValues = true>
class KeyRows {
 public:
  using Pair = TilePair<T, HeadDim>;

  static constexpr bool kInRegisters = HeadDim <= kMostNarrowHead;  // k and v

  FOVEAL_DEVICE explicit KeyRows(Pair& own) : own_(own), address_(own) {
    if constexpr (kInRegisters) {
      const int first_row = tile::warp_index() % tile::kWarpgroupWarps * tile::kWarpRows;
      tile::load(k_, own.scored, first_row);
      tile::load(v_, own.valued, first_row);
    }
  }

  // Once a step.
  FOVEAL_DEVICE void locate(int slot) {
    if constexpr (!kInRegisters) address_ = PairAddress(own_, varying_zero(slot));
  }

  FOVEAL_DEVICE void start_scores(Products& products, PairAddress step) const {
    if constexpr (kInRegisters) {
      start_product(products.scores, k_, step.scored);
    } else {
      start_product<T, HeadDim, key_panel_channels(HeadDim)>(products.scores, address_.scored,
                                                             step.scored);
    }
  }

  FOVEAL_DEVICE void start_d_weights(Products& products, PairAddress step) const {
    if constexpr (!FindsKeys) {
      arch::wgmma_commit();
    } else if constexpr (kInRegisters) {
      start_product(products.d_weights, v_, step.valued);
    } else {
      start_product<T, HeadDim>(products.d_weights, address_.valued, step.valued);
    }
  }

  template <class Bias = NoBias>
  FOVEAL_DEVICE void weigh(Products& products, const Params& params, const StepView& step,
                           const Bias& bias = {}) {
    step_.find(products, params, step, bias, terms_in(step.note.lse2), terms_in(step.note.delta));
  }

  [[nodiscard]] FOVEAL_DEVICE const auto& d_scores() const { return step_.d_scores; }

  FOVEAL_DEVICE void start_sums(PairAddress step) {
    pin();
    arch::wgmma_fence();
    if constexpr (FindsValues) add_product(d_v_, step_.weights, step.valued);
    if constexpr (FindsKeys) add_product(d_k_, step_.d_scores, step.scored);
    arch::wgmma_commit();
  }

  // Follows the wait for the sums.
  FOVEAL_DEVICE void pin() {
    if constexpr (FindsKeys) {
      tile::pin(d_k_);
      tile::pin<0, kTilePieces>(step_.d_scores);
    }
    if constexpr (FindsValues) {
      tile::pin(d_v_);
      tile::pin<0, kTilePieces>(step_.weights);
    }
  }

  // Unless every step hid them, the rows that do not count hold anything.
  FOVEAL_DEVICE void store(const Params& params, const Source& place, OwnRows rows, bool hidden) {
    const AttentionProblem& problem = params.problem;
    if constexpr (FindsValues)
      store_gradient<T>(params.gradients.v, problem.value_dim, place, rows, hidden, d_v_,
                        General ? problem.dropout.gain : 1);
    if constexpr (FindsKeys)
      store_gradient<T>(params.gradients.k, problem.head_dim, place, rows, hidden, d_k_,
                        problem.options.scale);
  }

 private:
  FOVEAL_DEVICE static auto terms_in(const ColumnTerms& terms) {
    return [&terms](int /*row*/, int piece_idx) { return terms.of_piece(piece_idx); };
  }

  const Pair& own_;
  PairAddress address_;
  tile::Operand<T, HeadDim> k_{};
  tile::Operand<T, HeadDim> v_{};
  tile::Accumulator<HeadDim> d_k_{};
  tile::Accumulator<HeadDim> d_v_{};
  Weights<T, true, General> step_{};
};

}  // namespace foveal::gpu::backward::sm90
