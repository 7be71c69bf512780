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
template <class T, int HeadDim, bool FindsKeys = true, bool FindsValues = true>
class KeyRows {
 public:
  using Pair = TilePair<T, HeadDim>;

  FOVEAL_DEVICE explicit KeyRows(const Pair& own) : own_(own), address_(own) {}

  // Once a step.
  FOVEAL_DEVICE void locate(int slot) { address_ = PairAddress(own_, varying_zero(slot)); }

  FOVEAL_DEVICE void start_scores(Products& products, PairAddress step) const {
    start_product<T, HeadDim>(products.scores, address_.scored, step.scored);
  }

  FOVEAL_DEVICE void start_d_weights(Products& products, PairAddress step) const {
    if constexpr (FindsKeys) {
      start_product<T, HeadDim>(products.d_weights, address_.valued, step.valued);
    } else {
      arch::wgmma_commit();
    }
  }

  FOVEAL_DEVICE void weigh(Products& products, const Params& params, const Note& note) {
    step_.find(
        products, params.scale,
        [&](int /*row*/, int piece_idx) { return note.lse2.of_piece(piece_idx); },
        [&](int /*row*/, int piece_idx) { return note.delta.of_piece(piece_idx); });
  }

  FOVEAL_DEVICE Weights<T>& weights() { return step_; }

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

  FOVEAL_DEVICE void store(const Params& params, const Source& place, const OwnRows& rows) {
    const AttentionProblem& problem = params.problem;
    if constexpr (FindsValues)
      store_gradient<T>(params.gradients.v, problem.value_dim, place, rows, d_v_, 1);
    if constexpr (FindsKeys)
      store_gradient<T>(params.gradients.k, problem.head_dim, place, rows, d_k_,
                        problem.options.scale);
  }

 private:
  const Pair& own_;
  PairAddress address_;
  tile::Accumulator<HeadDim> d_k_{};
  tile::Accumulator<HeadDim> d_v_{};
  Weights<T> step_{};
};

}  // namespace foveal::gpu::backward::sm90
