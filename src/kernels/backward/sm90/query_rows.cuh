// A warpgroup that owns 64 queries. It has KeyRows's functions.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/results.cuh"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/common/row_terms.h"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

template <class T, int HeadDim, bool General>
class QueryRows {
 public:
  using Pair = TilePair<T, HeadDim>;

  static constexpr bool kInRegisters = HeadDim <= kMostPairedHead;  // q and d_out

  FOVEAL_DEVICE QueryRows(Pair& own, Note& note) : own_(own), address_(own) {
    const int first_row = tile::warp_index() % tile::kWarpgroupWarps * tile::kWarpRows;
    if constexpr (kInRegisters) {
      tile::load(q_, own.scored, first_row);
      tile::load(d_out_, own.valued, first_row);
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      terms_[row] = {note.lse2[own_row(row)], note.delta[own_row(row)]};
    }
  }

  FOVEAL_DEVICE void locate(int slot) {
    if constexpr (!kInRegisters) address_ = PairAddress(own_, varying_zero(slot));
  }

  FOVEAL_DEVICE void start_scores(Products& products, PairAddress step) const {
    if constexpr (kInRegisters) {
      start_product(products.scores, q_, step.scored);
    } else {
      start_product<T, HeadDim>(products.scores, address_.scored, step.scored);
    }
  }

  FOVEAL_DEVICE void start_d_weights(Products& products, PairAddress step) const {
    if constexpr (kInRegisters) {
      start_product(products.d_weights, d_out_, step.valued);
    } else {
      start_product<T, HeadDim>(products.d_weights, address_.valued, step.valued);
    }
  }

  FOVEAL_DEVICE void weigh(Products& products, const Params& params, const StepView& step) {
    const auto four = [](float term) { return ColumnTerms::Four{{term, term, term, term}}; };
    step_.find(
        products, params, step, NoBias{},
        [&](int row, int /*piece_idx*/) { return four(terms_[row].lse2); },
        [&](int row, int /*piece_idx*/) { return four(terms_[row].delta); });
  }

  FOVEAL_DEVICE void start_sums(PairAddress step) {
    pin();
    arch::wgmma_fence();
    add_product(d_q_, step_.d_scores, step.scored);
    arch::wgmma_commit();
  }

  FOVEAL_DEVICE void pin() {
    tile::pin(d_q_);
    tile::pin<0, kTilePieces>(step_.d_scores);
  }

  FOVEAL_DEVICE void store(const Params& params, const Source& place, OwnRows rows, bool hidden) {
    const AttentionProblem& problem = params.problem;
    // An idle row's q may hold NaN.
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      d_q_.update_row(row, [&](float sum) { return terms_[row].idle() ? 0 : sum; });
    }
    store_gradient<T>(params.gradients.q, problem.head_dim, place, rows, hidden, d_q_,
                      problem.options.scale);
  }

 private:
  const Pair& own_;
  PairAddress address_;
  tile::Operand<T, HeadDim> q_{};
  tile::Operand<T, HeadDim> d_out_{};
  RowTerm terms_[tile::kThreadRows]{};
  tile::Accumulator<HeadDim> d_q_{};
  Weights<T, false, General> step_{};
};

}  // namespace foveal::gpu::backward::sm90
