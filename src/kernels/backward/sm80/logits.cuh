// The steps that are not plain: which pairs count, and what becomes of their scores.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/dropout.h"
#include "core/score_options.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/backward/sm80/steps.cuh"
#include "kernels/common/score_scale.cuh"
#include "tile/dropout.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

inline constexpr int kHalfRows = kStepRows / 2;
using HalfStep = tile::Accumulator<kHalfRows>;

// This thread's row 0 or 1. It may be past the tile's end.
FOVEAL_DEVICE int owned_token(const Item& item, int row) {
  return item.begin + arch::thread_index() / tile::kWarpThreads * tile::kWarpRows +
         tile::fragment_row(row);
}

// Of the warp's rows against a step's, from `first_row`.
template <bool OwnsKeys>
FOVEAL_DEVICE tile::KeptWeights kept_weights(const Params& params, const Item& item,
                                             const Step& step, int first_row) {
  const Candidate<OwnsKeys> candidate(params, step.candidate());
  const DropoutWords queries = item.seed.queries(item.sequence_idx, candidate.query_head(item));
  const DropoutWords keys = item.seed.keys();
  return {
      params.problem.dropout,
      tile::RowWords::from(OwnsKeys ? keys : queries, owned_token(item, 0) - tile::fragment_row(0)),
      OwnsKeys ? queries : keys, candidate.step * kStepRows + first_row};
}

// This thread's pairs in half a step.
template <bool OwnsKeys>
class Pairs {
 public:
  FOVEAL_DEVICE Pairs(const Params& params, const Item& item, const Step& step, int first_row)
      : candidate_(params, step.candidate()), first_column_(first_row + tile::fragment_column()) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int token = nearest_token(item, row);
      const std::uint32_t shown =
          step.present & item.in_window(candidate_.step, token, token) &
          shown_to_cell<OwnsKeys>(params, item, token / params.pairs.cell_tokens,
                                  candidate_.query_head(item), candidate_.step);
      visible_[row] = shown >> first_column_;
    }
  }

  // `index` is that of a value of a HalfStep.
  [[nodiscard]] FOVEAL_DEVICE bool visible(int index) const {
    return (visible_[index / 2 % 2] >> column_of(index) & 1) != 0;
  }

  [[nodiscard]] FOVEAL_DEVICE tile::ScorePlace place(const Item& item, int row, int column) const {
    const int owned = nearest_token(item, row);
    const int streamed =
        candidate_.step * kStepRows + first_column_ - tile::fragment_column() + column;
    const Tokens& queries = OwnsKeys ? item.streamed : item.owned;
    return {queries.batch, queries.first + (OwnsKeys ? streamed : owned),
            candidate_.query_head(item), OwnsKeys ? owned : streamed};
  }

  FOVEAL_DEVICE void add_alibi(HalfStep& logits, const AlibiSlopes& slopes,
                               const Item& item) const {
    const float slope = slopes.at(item.sequence_idx, candidate_.query_head(item));
    const int first = candidate_.step * kStepRows + first_column_ - tile::fragment_column();
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      tile::add_alibi(logits, row, slope,
                      tile::distances_from(first - item.owned_offset - nearest_token(item, row)));
    }
  }

  FOVEAL_DEVICE void add_bias(HalfStep& logits, const ElementMask& bias, const Item& item) const {
    const std::int64_t row_stride = OwnsKeys ? bias.key_stride : bias.strides.token;
    const std::int64_t column_stride = OwnsKeys ? bias.strides.token : bias.key_stride;
    const std::int64_t first =
        bias.strides.offset(item.owned.batch, 0, candidate_.query_head(item)) +
        (candidate_.step * kStepRows + first_column_) * column_stride;
    tile::with_elements(bias.data, bias.dtype, [&](const auto* elements) {
#pragma unroll
      for (int i = 0; i < HalfStep::kValues; ++i) {
        const std::int64_t offset =
            first + nearest_token(item, i / 2 % 2) * row_stride + column_of(i) * column_stride;
        logits.values[i] += arch::to_float(elements[visible(i) ? offset : 0]);
      }
    });
  }

 private:
  FOVEAL_DEVICE static int column_of(int index) { return index / 4 * 8 + index % 2; }

  FOVEAL_DEVICE static int nearest_token(const Item& item, int row) {
    return std::min(owned_token(item, row), item.end - 1);
  }

  Candidate<OwnsKeys> candidate_;
  int first_column_;
  std::uint32_t visible_[tile::kThreadRows];
};

template <class T>
FOVEAL_DEVICE float rounded(float value) {
  return tile::unpack<T>(arch::pack<T>(value, 0), 0);
}

// Turns scores into logits. `slopes` gets their derivatives, but for the scale.
// No two operations here may fuse: every pass must find the same bits, however large a logit is.
template <class T, bool OwnsKeys>
FOVEAL_DEVICE void find_logits(HalfStep& scores, HalfStep& slopes, const Pairs<OwnsKeys>& pairs,
                               const Params& params, const Item& item) {
  const auto place = [&](int row, int column) { return pairs.place(item, row, column); };
  tile::differentiate_logits(scores, slopes, params.scale, place, [&](float factor) {
    if (params.rounds_scores) {
      scores.update([&](float score) { return coarse_score<T>(score, params.coarse_scale); });
    } else {
      scores.update([&](float score) { return arch::rounded_product(score, factor); });
    }
  });
  const AlibiSlopes& alibi = params.problem.options.alibi;
  if (alibi.present()) pairs.add_alibi(scores, alibi, item);
  const ElementMask& mask = params.problem.mask;
  if (mask.is_additive()) pairs.add_bias(scores, mask, item);
}

}  // namespace foveal::gpu::backward::sm80
