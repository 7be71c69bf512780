// A warp's 16 owned rows: their operands, their sums, and the arithmetic of a step.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_pattern.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/logits.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/backward/sm80/products.cuh"
#include "kernels/backward/sm80/row_measure.cuh"
#include "kernels/backward/sm80/rows.cuh"
#include "kernels/backward/sm80/steps.cuh"
#include "kernels/backward/sm80/storage.cuh"
#include "kernels/common/row_terms.h"
#include "tile/dropout.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::backward::sm80 {

// Only a careful instance can measure rows and shrink dS, which takes more registers.
template <class C, bool Careful>
class WarpRows {
 public:
  FOVEAL_DEVICE WarpRows(const Params& params, Storage<C>& shared)
      : params_(params), shared_(shared) {
    load_operand(scored_, params.owned.scored, params.problem.head_dim);
    if constexpr (C::kFindsScored) {
      load_operand(valued_, params.owned.valued, params.problem.value_dim);
    }
    if constexpr (C::kParksValued) {
#pragma unroll
      for (int i = 0; i < kWidth / 16; ++i) {
        const auto& words = valued_.steps[i];
        shared.parked[i][arch::thread_index()] = {{words[0], words[1], words[2], words[3]}};
      }
    }
    if constexpr (!C::kOwnsKeys) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) terms_[row] = {owned_term(row)};
    }
  }

  // The whole warp calls it.
  [[nodiscard]] FOVEAL_DEVICE bool any_counts() const {
    return arch::any_lane(counts(0) || counts(1));
  }

  template <bool Drops>
  FOVEAL_DEVICE void add_plain_step(int stage, const Step& step) {
#pragma unroll
    for (int first_row = 0; first_row < kStepRows; first_row += C::kPlainRows) {
      Tiles<C::kPlainRows> tiles = multiply<C::kPlainRows>(stage, first_row);
      const tile::KeptWeights kept = kept_in(step, first_row);
      for_each_pair<C::kPlainRows>(stage, first_row, [&](int i, const RowTerm& term) {
        float& weight = tiles.weights.values[i];
        weight = arch::exp2(arch::fma(weight, params_.scale.outer_log2, -term.lse2));
        if constexpr (Drops)
          return kept.differentiate(i, weight, tiles.d_scores.values[i], term.delta);
        tiles.d_scores.values[i] = weight * (tiles.d_scores.values[i] - term.delta);
      });
      accumulate(tiles, stage, first_row);
    }
  }

  // Hidden pairs are selected away: a weight may overflow, and an owned row may hold NaN.
  FOVEAL_DEVICE void add_any_step(int stage, const Step& step) {
    for_each_half(
        stage, step, [&](int first_row, const Pairs<C::kOwnsKeys>& pairs, Tiles<kHalfRows>& tiles) {
          HalfStep slopes{};
          find_logits<T>(tiles.weights, slopes, pairs, params_, shared_.item);
          if constexpr (kShrinks) slopes.scale_rows(shrinks_);
          for_each_pair<kHalfRows>(stage, first_row, [&](int i, const RowTerm& term) {
            const float logit = tiles.weights.values[i] - reference_of(stage, first_row, i);
            const float weight = arch::exp2(arch::fma(logit, kLog2E, -term.lse2));
            const float d_score =
                weight * (tiles.d_scores.values[i] - term.delta) * slopes.values[i];
            tiles.weights.values[i] = pairs.visible(i) ? weight : 0;
            tiles.d_scores.values[i] = pairs.visible(i) ? d_score : 0;
          });
          if (C::kFindsValued && params_.problem.dropout.present()) {
            const tile::KeptWeights kept = kept_in(step, first_row);
#pragma unroll
            for (int i = 0; i < HalfStep::kValues; ++i) {
              if (!kept.has(i)) tiles.weights.values[i] = 0;
            }
          }
          accumulate(tiles, stage, first_row);
          // What huge keys have in common cancels in d_q only if dS has twice T's bits.
          if constexpr (Careful && !C::kOwnsKeys) {
            tiles.d_scores.update([](float d_score) { return d_score - rounded<T>(d_score); });
            accumulate(tiles, stage, first_row);
          }
        });
  }

  FOVEAL_DEVICE void measure_step(RowMeasure (&measures)[tile::kThreadRows], int stage,
                                  const Step& step) {
    for_each_half(
        stage, step,
        [&](int /*first_row*/, const Pairs<C::kOwnsKeys>& pairs, const Tiles<kHalfRows>& tiles) {
          HalfStep logits = tiles.weights;
          HalfStep slopes{};
          find_logits<T>(logits, slopes, pairs, params_, shared_.item);
#pragma unroll
          for (int i = 0; i < HalfStep::kValues; ++i) {
            if (!pairs.visible(i)) continue;
            measures[i / 2 % 2].add(tiles.weights.values[i], logits.values[i],
                                    tiles.d_scores.values[i]);
          }
        });
  }

  // The whole warp calls it.
  FOVEAL_DEVICE void refine_terms(RowMeasure (&measures)[tile::kThreadRows]) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      measures[row].join_lanes();
      if (!has_large_lse(row)) continue;
      measures[row].refine(terms_[row], params_, shared_.item, owned_token(shared_.item, row));
    }
  }

  [[nodiscard]] FOVEAL_DEVICE bool has_large_lse() const {
    return has_large_lse(0) || has_large_lse(1);
  }

  [[nodiscard]] FOVEAL_DEVICE bool overflowed() const { return overflowed(0) || overflowed(1); }

  // Clears the sums, and from now on shrinks the dS of the rows that overflowed.
  FOVEAL_DEVICE void restart_shrunk() {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (overflowed(row)) shrinks_[row] *= 0x1p-13F;
    }
    d_scored_ = {};
    d_valued_ = {};
  }

  FOVEAL_DEVICE void store() {
    const AttentionProblem& problem = params_.problem;
    if constexpr (C::kFindsScored) {
      if constexpr (kShrinks) d_scored_.scale_rows({1 / shrinks_[0], 1 / shrinks_[1]});
      store_sums(d_scored_, params_.results.scored, problem.head_dim, problem.options.scale);
    }
    if constexpr (C::kFindsValued) {
      store_sums(d_valued_, params_.results.valued, problem.value_dim, problem.dropout.gain);
    }
  }

 private:
  using T = typename C::T;
  static constexpr int kWidth = C::kWidth;
  using Operand = tile::Operand<T, kWidth>;
  using Sums = tile::Accumulator<kWidth>;

  static constexpr bool kShrinks = Careful && C::kMayOverflow;

  // They start as the scores and as d_out v^T.
  template <int Count>
  struct Tiles {
    tile::Accumulator<Count> weights;
    tile::Accumulator<Count> d_scores;
  };

  [[nodiscard]] FOVEAL_DEVICE RowTerm owned_term(int row) const {
    const Item& item = shared_.item;
    const int token = owned_token(item, row);
    if (token >= item.end) return {};
    return params_.terms.of_head(item.owned.batch, item.owned.head)[item.owned.first + token];
  }

  [[nodiscard]] FOVEAL_DEVICE tile::KeptWeights kept_in(const Step& step, int first_row) const {
    return kept_weights<C::kOwnsKeys>(params_, shared_.item, step, first_row);
  }

  // Rows do not mix, so one that does not count may hold anything until it is stored as zeros.
  [[nodiscard]] FOVEAL_DEVICE bool counts(int row) const {
    if constexpr (!C::kOwnsKeys) return !terms_[row].term.idle();
    const BlockPattern& pattern = params_.problem.blocks;
    const int key = owned_token(shared_.item, row);
    if (key >= shared_.item.end) return false;
    if (!pattern.key_sizes.present()) return true;
    const TokenRange real = pattern.keys_of(key / pattern.block_keys, shared_.item.end);
    return key - real.first < real.count;
  }

  [[nodiscard]] FOVEAL_DEVICE bool has_large_lse(int row) const {
    constexpr DType kInputs = std::is_same_v<T, Half> ? DType::float16 : DType::bfloat16;
    return !C::kOwnsKeys && terms_[row].term.is_large(kInputs);
  }

  // An infinite dS spoils every channel of its row.
  [[nodiscard]] FOVEAL_DEVICE bool overflowed(int row) const {
    return C::kMayOverflow && !(arch::abs(d_scored_.at(row, 0, 0)) < kInfinity) && counts(row);
  }

  // For the query of a half step's value.
  [[nodiscard]] FOVEAL_DEVICE float reference_of(int stage, int first_row, int index) const {
    if constexpr (C::kOwnsKeys) {
      const int column = first_row + index / 4 * 8 + tile::fragment_column() + index % 2;
      return shared_.terms[stage][column].reference;
    } else {
      return Careful ? terms_[index / 2 % 2].reference : 0;
    }
  }

  FOVEAL_DEVICE static int first_owned_row() {
    return arch::thread_index() / tile::kWarpThreads * tile::kWarpRows;
  }

  FOVEAL_DEVICE void load_operand(Operand& operand, const Rows& rows, int width) const {
    load_owned(operand, rows, width, shared_.item, first_owned_row());
  }

  template <int Count>
  [[nodiscard]] FOVEAL_DEVICE Tiles<Count> multiply(int stage, int first_row) const {
    const Stage<C>& streamed = shared_.stages[stage];
    Tiles<Count> tiles{};
    sum_over_channels(&tiles.weights, from_registers(&scored_), streamed.scored, first_row);
    if constexpr (C::kParksValued) {
      const auto parked = [&](int /*band*/, int piece, std::uint32_t (&words)[4]) {
        const arch::Bytes16 chunk = shared_.parked[piece][arch::thread_index()];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = chunk.words[i];
      };
      sum_over_channels(&tiles.d_scores, parked, streamed.valued, first_row);
    } else if constexpr (C::kFindsScored) {
      sum_over_channels(&tiles.d_scores, from_registers(&valued_), streamed.valued, first_row);
    }
    return tiles;
  }

  // Calls `body` with the first row, the pairs and the products of each half that has rows.
  template <class Body>
  FOVEAL_DEVICE void for_each_half(int stage, const Step& step, const Body& body) const {
#pragma unroll 1
    for (int first_row = 0; first_row < kStepRows; first_row += kHalfRows) {
      if ((step.present >> first_row & 0xFFFFU) == 0) continue;
      const Pairs<C::kOwnsKeys> pairs(params_, shared_.item, step, first_row);
      Tiles<kHalfRows> tiles = multiply<kHalfRows>(stage, first_row);
      if (C::kFindsScored && params_.problem.dropout.present()) {
        kept_in(step, first_row).drop_with_gain(tiles.d_scores);
      }
      body(first_row, pairs, tiles);
    }
  }

  // Calls `body` with the index of each of a tile's values, and its query's terms.
  template <int Count, class Body>
  FOVEAL_DEVICE void for_each_pair(int stage, int first_row, const Body& body) const {
#pragma unroll
    for (int group = 0; group < Count / 8; ++group) {
      RowTerm columns[2];
      if constexpr (C::kOwnsKeys) {
        const int column = first_row + 8 * group + tile::fragment_column();
        columns[0] = shared_.terms[stage][column].term;
        columns[1] = shared_.terms[stage][column + 1].term;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        body(4 * group + i, C::kOwnsKeys ? columns[i % 2] : terms_[i / 2].term);
      }
    }
  }

  template <int Count>
  FOVEAL_DEVICE void accumulate(const Tiles<Count>& tiles, int stage, int first_row) {
    const Stage<C>& streamed = shared_.stages[stage];
    tile::Operand<T, Count> left;
    if constexpr (C::kFindsValued) {
      left.round(tiles.weights);
      sum_over_rows(&d_valued_, &left, streamed.valued, first_row);
    }
    if constexpr (C::kFindsScored) {
      left.round(tiles.d_scores);
      sum_over_rows(&d_scored_, &left, streamed.scored, first_row);
    }
  }

  FOVEAL_DEVICE void store_sums(Sums& sums, const Rows& target, int width, float factor) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const bool kept = counts(row);
      sums.update_row(row, [&](float sum) { return kept ? sum * factor : 0; });
    }
    store_owned<T>(sums, target, width, params_, shared_.item, first_owned_row());
  }

  const Params& params_;
  Storage<C>& shared_;
  Operand scored_{};
  Operand valued_{};
  PaddedTerm terms_[tile::kThreadRows];        // of owned queries
  float shrinks_[tile::kThreadRows] = {1, 1};  // what dS is multiplied by
  Sums d_scored_{};
  Sums d_valued_{};
};

}  // namespace foveal::gpu::backward::sm80
