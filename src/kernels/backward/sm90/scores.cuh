// From a step's two products to its weights P and its scores' gradient dS; see backward_problem.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/common/row_terms.h"
#include "tile/fragments.cuh"
#include "tile/logit_scale.h"
#include "tile/logits.cuh"
#include "tile/products.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

// This thread's row 0 or 1, among its warpgroup's.
FOVEAL_DEVICE int own_row(int row) {
  return arch::thread_index() / tile::kWarpThreads % tile::kWarpgroupWarps * tile::kWarpRows +
         tile::fragment_row(row);
}

struct Products {
  tile::Accumulator<kTileTokens> scores;
  tile::Accumulator<kTileTokens> d_weights;
};

// dS leaves out the softmax's scale, which is applied to the sums in fp32.
template <class T>
struct Weights {
  tile::Operand<T, kTileTokens> weights;
  tile::Operand<T, kTileTokens> d_scores;

  // Waits for the products. lse2_of(row, piece) gives the terms of this thread's four columns
  // there.
  template <class Lse2Of, class DeltaOf>
  FOVEAL_DEVICE void find(Products& products, const tile::LogitScale& scale, const Lse2Of& lse2_of,
                          const DeltaOf& delta_of) {
    float* const scores = products.scores.values;
    float* const d_weights = products.d_weights.values;
    const auto exponentiate = [&](int i, float term) {
      scores[i] = arch::exp2(arch::fma(scores[i], scale.outer_log2, -term));
    };
    const Terms lse2(lse2_of);
    tile::await_product<1>(products.scores);
    if (!scale.capped()) [[likely]] {
      lse2.each_score(exponentiate);
    }
    const Terms delta(delta_of);
    tile::await_product<0>(products.d_weights);
    delta.each_score([&](int i, float term) { d_weights[i] -= term; });
    if (scale.capped()) [[unlikely]] {
      Terms(lse2_of).each_score([&](int i, float term) {
        scores[i] = tile::Softcap{scale.inner}(scores[i]);
        d_weights[i] *= tile::Softcap::derivative(scores[i]);
        exponentiate(i, term);
      });
    }
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) d_weights[i] *= scores[i];
    weights.round(products.scores);
    d_scores.round(products.d_weights);
  }

  // Clears bits instead of multiplying: what is hidden may be infinite or NaN.
  FOVEAL_DEVICE void hide(const Note& note, const OwnRows& rows, Band band) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int position = rows.position(own_row(row));
      const Span seen = rows.counts(own_row(row)) ? band.reach({position, position + 1}) : Span{};
#pragma unroll
      for (int step = 0; step < kTilePieces; ++step) {
        const Span piece = note.pieces[step];
        const int begin = std::max(seen.begin, piece.begin);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int left = piece.end - kPieceTokens + 8 * half + tile::fragment_column();
          const std::uint32_t kept = (left >= begin && left < seen.end ? 0xFFFFU : 0) |
                                     (left + 1 >= begin && left + 1 < seen.end ? 0xFFFF0000U : 0);
          weights.steps[step][2 * half + row] &= kept;
          d_scores.steps[step][2 * half + row] &= kept;
        }
      }
    }
  }

 private:
  // Loading them takes long, so it starts before the wait for the product that needs them.
  struct Terms {
    ColumnTerms::Four pieces[kTilePieces][tile::kThreadRows];

    template <class TermsOf>
    FOVEAL_DEVICE explicit Terms(const TermsOf& terms_of) {
#pragma unroll
      for (int i = 0; i < 2 * kTilePieces; ++i) pieces[i / 2][i % 2] = terms_of(i % 2, i / 2);
    }

    template <class Body>
    FOVEAL_DEVICE void each_score(const Body& body) const {
#pragma unroll
      for (int i = 0; i < kTileTokens / 2; ++i) {
        body(i, pieces[i / 8][i / 2 % 2].elements[i / 4 % 2 * 2 + i % 2]);
      }
    }
  };
};

// `own` is a KeyRows or a QueryRows. Returns whether the step is the last.
template <class Own>
FOVEAL_DEVICE bool weigh_step(Own& own, Products& products, const Params& params, const Note& note,
                              int warpgroup, const OwnRows& rows, const Band& band) {
  const int flags = note.flags;
  own.weigh(products, params, note);
  // A vote tells the compiler that lanes agree, and unlike a shuffle it takes no time.
  if (arch::any_lane((flags & Note::kEdge << warpgroup) != 0)) [[unlikely]] {
    own.weights().hide(note, rows, band);
  }
  return arch::any_lane((flags & Note::kLast) != 0);
}

}  // namespace foveal::gpu::backward::sm90
