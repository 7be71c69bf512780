// From a step's two products to its weights P and its scores' gradient dS; see backward_problem.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/dropout.h"
#include "core/score_options.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/common/row_terms.h"
#include "kernels/masks/tile_meetings.h"
#include "tile/dropout.cuh"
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

// A step, as one warpgroup sees it.
struct StepView {
  const Note& note;    // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  const OwnTile& own;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  int warpgroup;
  int flags = note.flags;

  // A vote tells the compiler that lanes agree, and unlike a shuffle it takes no time.
  [[nodiscard]] FOVEAL_DEVICE bool is(int flag) const {
    return arch::any_lane((flags & flag << (flag == Note::kLast ? 0 : warpgroup)) != 0);
  }

  [[nodiscard]] FOVEAL_DEVICE const Note::Share& share() const { return note.shares[warpgroup]; }
  [[nodiscard]] FOVEAL_DEVICE int position(int row) const {
    return own.rows.position(own_row(row));
  }
  [[nodiscard]] FOVEAL_DEVICE int first_column(int piece_idx) const {
    return note.pieces[piece_idx].end - kPieceTokens;
  }
};

template <class T, int Keys>
FOVEAL_DEVICE void write_d_scores(tile::SharedTile<T, Keys, kTileTokens>& target, int warp,
                                  const tile::Operand<T, kTileTokens>& own) {
#pragma unroll
  for (int piece = 0; piece < kTilePieces; ++piece) {
    arch::store_matrices(target.fragment(warp * tile::kWarpRows, piece), own.steps[piece]);
  }
}

struct NoBias {
  [[nodiscard]] FOVEAL_DEVICE static bool present() { return false; }
  FOVEAL_DEVICE void add(tile::Accumulator<kTileTokens>& /*logits*/) const {}
};

// dS leaves out the softmax's scale, which is applied to the sums in fp32.
template <class T, bool OwnsKeys, bool General>
struct Weights {
  tile::Operand<T, kTileTokens> weights;
  tile::Operand<T, kTileTokens> d_scores;

  // Waits for the products. lse2_of(row, piece) gives the terms of this thread's four columns
  // there. A cap goes with none of the bias, ALiBi and dropout.
  template <class Bias, class Lse2Of, class DeltaOf>
  FOVEAL_DEVICE void find(Products& products, const Params& params, const StepView& step,
                          const Bias& bias, const Lse2Of& lse2_of, const DeltaOf& delta_of) {
    const tile::LogitScale& scale = params.scale;
    const ScoreOptions& options = params.problem.options;
    float* const scores = products.scores.values;
    float* const d_weights = products.d_weights.values;
    const auto exponentiate = [&](int i, float term) {
      scores[i] = arch::exp2(arch::fma(scores[i], scale.outer_log2, -term));
    };
    const Terms lse2(lse2_of);
    tile::await_product<1>(products.scores);
    const bool capped = General && scale.capped();
    if (General && (bias.present() || options.alibi.present())) [[unlikely]] {
      lse2.each_score(
          [&](int i, float term) { scores[i] = arch::fma(scores[i], scale.outer_log2, -term); });
      add_terms(products.scores, params, step, bias);
      products.scores.update([](float logit) { return arch::exp2(logit); });
    } else if (!scale.capped()) [[likely]] {
      // Without this branch, ptxas would first wait for the second product.
      lse2.each_score(exponentiate);
    }
    const Terms delta(delta_of);
    tile::await_product<0>(products.d_weights);
    if (General && params.problem.dropout.present()) [[unlikely]] {
      drop(products, params.problem.dropout, step, delta_of);
    } else {
      delta.each_score([&](int i, float term) { d_weights[i] -= term; });
      if (capped) [[unlikely]] {
        Terms(lse2_of).each_score([&](int i, float term) {
          cap(products, scale, i);
          exponentiate(i, term);
        });
      }
#pragma unroll
      for (int i = 0; i < kTileTokens / 2; ++i) d_weights[i] *= scores[i];
      weights.round(products.scores);
      d_scores.round(products.d_weights);
    }
    hide(params, step);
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

  // That of an accumulator's value.
  FOVEAL_DEVICE static float term_at(const auto& terms_of, int i) {
    return terms_of(i / 2 % 2, i / 8).elements[i / 4 % 2 * 2 + i % 2];
  }

  FOVEAL_DEVICE static void cap(Products& products, const tile::LogitScale& scale, int i) {
    const float score = products.scores.values[i] =
        tile::Softcap{scale.inner}(products.scores.values[i]);
    products.d_weights.values[i] *= tile::Softcap::derivative(score);
  }

  FOVEAL_DEVICE static void add_terms(tile::Accumulator<kTileTokens>& logits, const Params& params,
                                      const StepView& step, const auto& bias) {
    if (bias.present()) bias.add(logits);
    if (!params.problem.options.alibi.present()) return;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int position = step.position(row) + step.own.offset;
      tile::add_alibi(logits, row, step.note.options.slope, [&](int group) {
        return tile::distances_from(step.first_column(group / 2) - position)(group % 2);
      });
    }
  }

  FOVEAL_DEVICE void drop(const Products& products, const Dropout& dropout, const StepView& step,
                          const auto& delta_of) {
    const DropoutWords rows =
        OwnsKeys ? step.note.options.key_words : step.note.options.query_words;
    const DropoutWords columns =
        OwnsKeys ? step.note.options.query_words : step.note.options.key_words;
    const tile::RowWords words{{rows[step.position(0)], rows[step.position(1)]}};
#pragma unroll
    for (int piece = 0; piece < kTilePieces; ++piece) {
      const tile::KeptWeights kept(dropout, words, columns, step.first_column(piece));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        float weight[2];
        float d_score[2];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          weight[side] = products.scores.values[8 * piece + 2 * pair + side];
          d_score[side] = products.d_weights.values[8 * piece + 2 * pair + side];
          kept.differentiate(2 * pair + side, weight[side], d_score[side],
                             term_at(delta_of, 8 * piece + 2 * pair + side));
        }
        weights.steps[piece][pair] = arch::pack<T>(weight[0], weight[1]);
        d_scores.steps[piece][pair] = arch::pack<T>(d_score[0], d_score[1]);
      }
    }
  }

  // Clears bits instead of multiplying: what is hidden may be infinite or NaN.
  FOVEAL_DEVICE void keep(int row, int group, bool left, bool right) {
    const std::uint32_t kept = (left ? 0xFFFFU : 0) | (right ? 0xFFFF0000U : 0);
    weights.steps[group / 2][group % 2 * 2 + row] &= kept;
    d_scores.steps[group / 2][group % 2 * 2 + row] &= kept;
  }

  FOVEAL_DEVICE void hide(const Params& params, const StepView& step) {
    // A branch that is taken costs tens of clocks, so a plain step meets only this one.
    if (!step.is(Note::kUnseen | Note::kEdge | Note::kMasked)) return;
    if (OwnsKeys && step.is(Note::kUnseen)) hide_unseen(step);
    if (step.is(Note::kEdge)) hide_edge(step);
    if (General && step.is(Note::kMasked)) {
      hide_masked(params.meetings.bits[step.share().meeting.bits], step);
    }
  }

  FOVEAL_DEVICE void hide_unseen(const StepView& step) {
    const std::uint64_t rows = step.share().limit > 0 ? step.own.seen >> own_row(0) : 0;
#pragma unroll
    for (int i = 0; i < 4 * kTilePieces; ++i) {
      const bool seen = (rows >> i % 2 * 8 & 1) != 0;
      keep(i % 2, i / 2, seen, seen);
    }
  }

  FOVEAL_DEVICE void hide_edge(const StepView& step) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int position = step.position(row);
      const Span seen = step.own.band.reach({position, position + 1});
      const int end = std::min(seen.end, step.share().limit);
#pragma unroll
      for (int group = 0; group < 2 * kTilePieces; ++group) {
        const int begin = std::max(seen.begin, step.note.pieces[group / 2].begin);
        const int left = step.first_column(group / 2) + group % 2 * 8 + tile::fragment_column();
        keep(row, group, left >= begin && left < end, left + 1 >= begin && left + 1 < end);
      }
    }
  }

  // Such a step's columns are adjacent, and of one tile.
  FOVEAL_DEVICE void hide_masked(const MeetingBits& bits, const StepView& step) {
    const int missing = -step.note.pieces[kTilePieces - 1].end & (kTileTokens - 1);
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const std::uint64_t stored =
          (OwnsKeys ? bits.of_key : bits.of_query)[step.position(row) & (kTileTokens - 1)];
      const std::uint64_t shown = stored << missing >> tile::fragment_column();
#pragma unroll
      for (int group = 0; group < 2 * kTilePieces; ++group) {
        const auto word = static_cast<std::uint32_t>(shown >> group / 4 * 32);
        keep(row, group, (word & 1U << group % 4 * 8) != 0, (word & 2U << group % 4 * 8) != 0);
      }
    }
  }
};

}  // namespace foveal::gpu::backward::sm90
