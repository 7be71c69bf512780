// A warp's 16 rows: their queries, their softmax and their sums of values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "kernels/masks/bit_range.cuh"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/decode/sm80/products.cuh"
#include "kernels/paged/decode/sm80/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fitted_queries.cuh"
#include "tile/fragments.cuh"
#include "tile/key_scales.cuh"
#include "tile/logits.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

template <class S>
class WarpRows {
 public:
  FOVEAL_DEVICE WarpRows(const Params& params, const Share& share)
      : params_(params),
        share_(share),
        slices_(1 << slice_shift(share)),
        first_row_((tile::warp_index() >> slice_shift(share)) * tile::kWarpRows),
        first_step_(first_row_ < share.rows ? tile::warp_index() & (slices_ - 1) : S::kSteps) {}

  // Also finds all else that is fixed for a row.
  FOVEAL_DEVICE void load_queries() {
    const PagedProblem& problem = params_.problem;
    float scale = params_.scale.capped() ? params_.scale.inner : params_.scale.outer_log2;
    if (S::kFp8 && !params_.scales_vary) {
      scale *= problem.k.scale.at(0, 0, share_.kv_head);
      value_scale_ = problem.v.scale.at(0, 0, share_.kv_head);
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int token = tile_row(row) / params_.plan.tile_heads;
      keys_[row] = visible_keys(params_, share_.item.tile, token);
      token_bit_[row] = 1U << (token & 31);
      score_scale_[row] = scale;
      load_row(row, static_cast<const std::uint16_t*>(problem.q.data) +
                        share_.offset(params_.plan, problem.q.strides, tile_row(row)));
    }
    if (S::kFp8 && problem.q.dtype == BFloat16::kDType) tile::fit_to_half(queries_, score_scale_);
  }

  FOVEAL_DEVICE void attend(const Storage<S>& storage, int slot, int parity) {
#pragma unroll 1
    for (int step = first_step_; step < S::kSteps; step += slices_) {
      attend_step(storage.steps[slot][step], storage.notes[slot][step],
                  storage.scales[parity][step]);
    }
  }

  FOVEAL_DEVICE void store(WarpResult<S>& result) {
    if constexpr (S::kFp8) {
      const float factor = params_.scales_vary ? value_gain_.inverse() : value_scale_;
      // A head's scale may be NaN if none of its keys is seen.
      const auto own = [&](int row) { return maximum_[row] == -kInfinity ? 0 : factor; };
      out_.scale_rows({own(0), own(1)});
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      store_row<S>(result.rows[tile::fragment_row(row)], out_, row);
      const float sum = tile::sum_over_lanes<tile::kRowLanes>(sum_[row]);
      if (tile::fragment_column() == 0)
        result.statistics[tile::fragment_row(row)] = {maximum_[row], sum};
    }
  }

 private:
  using Scores = tile::Accumulator<S::kStepKeys>;
  static constexpr int kQuerySteps = Queries<S>::kSteps;

  // Spare rows repeat the last, so they need no mask of their own.
  [[nodiscard]] FOVEAL_DEVICE int tile_row(int row) const {
    return std::min(first_row_ + tile::fragment_row(row), share_.rows - 1);
  }

  FOVEAL_DEVICE void load_row(int row, const std::uint16_t* query) {
#pragma unroll
    for (int index = 0; index < kQuerySteps / 2; ++index) {
      const int channel = 8 * query_chunk<S>(index);
      const bool exists = channel < params_.problem.head_dim;
      const auto bits = *reinterpret_cast<const arch::Bytes16*>(query + (exists ? channel : 0));
      // Without an instruction between, ptxas leaves the words where they were loaded, and gathers
      // them anew for every product.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        queries_.steps[2 * index + i / 2][2 * (i % 2) + row] =
            arch::choose_bits(exists ? ~0U : 0, bits.words[i], 0);
      }
    }
  }

  FOVEAL_DEVICE void attend_step(const Step<S>& step, StepNote note, const StepScales<S>& scales) {
    std::uint32_t visible[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const std::uint32_t in_range =
          bits_between(keys_[row].begin - note.first_key, keys_[row].end - note.first_key);
      visible[row] = (note.tokens & token_bit_[row]) != 0 ? note.present & in_range : 0;
    }
    if (!arch::any_lane((visible[0] | visible[1]) != 0)) return;
    const bool masked = arch::any_lane((visible[0] & visible[1]) != bits_between(0, S::kStepKeys));
    const bool scales_vary = S::kFp8 && params_.scales_vary;

    Scores scores = score<S>(queries_, step.k);
    scores.scale_rows(score_scale_);
    if (scales_vary) tile::scale_keys(&scores, own_scales(scales.k));
    const bool has_alibi = params_.problem.options.alibi.present();
    if (masked || params_.scale.capped() || has_alibi) [[unlikely]] {
      if (params_.scale.capped()) cap(scores, note);
      if (has_alibi) add_alibi(scores, note);
      hide_keys(scores, visible);
    }

    float rescale[tile::kThreadRows];
    weigh(scores, rescale);
    if (scales_vary) scale_values(scores, own_scales(scales.v), rescale);
    tile::Operand<typename S::Operand, S::kStepKeys> weights;
    weights.round(scores);
    if (arch::any_lane(rescale[0] != 1 || rescale[1] != 1)) out_.scale_rows(rescale);
    add_values<S>(out_, weights, step.v);
  }

  FOVEAL_DEVICE void cap(Scores& scores, StepNote note) const {
    const auto place = [&](int row, int column) -> tile::ScorePlace {
      return {0, share_.token(params_.plan, tile_row(row)),
              share_.head(params_.plan, tile_row(row)), note.first_key + column};
    };
    auto rest = params_.scale;
    rest.inner = 1;  // it went into `score_scale_`
    tile::to_logits<tile::LogBase::kTwo>(scores, rest, true, true, place);
  }

  FOVEAL_DEVICE void add_alibi(Scores& logits, StepNote note) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int head = share_.head(params_.plan, tile_row(row));
      const int position =
          share_.item.tile.first_position + tile_row(row) / params_.plan.tile_heads;
      tile::add_alibi(logits, row,
                      params_.problem.options.alibi.at(share_.item.request, head) * kLog2E,
                      tile::distances_from(note.first_key - position));
    }
  }

  // One for each of this lane's columns of the scores.
  struct KeyScales {
    float values[S::kStepKeys / 4];

    [[nodiscard]] FOVEAL_DEVICE tile::Vector<float, 4> of_step(int step) const {
      return {{values[4 * step], values[4 * step + 1], values[4 * step + 2], values[4 * step + 3]}};
    }
  };

  FOVEAL_DEVICE static KeyScales own_scales(const float* scales) {
    KeyScales own;
#pragma unroll
    for (int group = 0; group < Scores::kGroups; ++group) {
      const auto pair = tile::load_vector<2>(scales + 8 * group + tile::fragment_column());
      own.values[2 * group] = pair.elements[0];
      own.values[2 * group + 1] = pair.elements[1];
    }
    return own;
  }

  FOVEAL_DEVICE void scale_values(Scores& weights, KeyScales scales,
                                  float (&rescale)[tile::kThreadRows]) {
    const float factor = value_gain_.apply<tile::kRowLanes>(scales.values);
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) rescale[row] *= factor;
    tile::scale_keys(&weights, scales);
  }

  FOVEAL_DEVICE static void hide_keys(Scores& logits,
                                      const std::uint32_t (&visible)[tile::kThreadRows]) {
#pragma unroll
    for (int i = 0; i < Scores::kValues; ++i) {
      const std::uint32_t own = visible[i / 2 % 2] >> tile::fragment_column();
      if ((own >> (i / 4 * 8 + i % 2) & 1) == 0) logits.values[i] = -kInfinity;
    }
  }

  // Turns logits into weights. Earlier sums must be multiplied by `rescale`.
  FOVEAL_DEVICE void weigh(Scores& logits, float (&rescale)[tile::kThreadRows]) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float maximum = arch::max(maximum_[row], logits.row_max(row));
      const float shift = tile::shift_for(maximum);
      rescale[row] = maximum == maximum_[row] ? 1 : arch::exp2(maximum_[row] - shift);
      maximum_[row] = maximum;
      sum_[row] *= rescale[row];
      logits.update_row(row, [&](float logit) {
        const float weight = arch::exp2(logit - shift);
        sum_[row] += weight;
        return weight;
      });
    }
  }

  const Params& params_;
  const Share& share_;
  int slices_;
  int first_row_;
  int first_step_;

  Queries<S> queries_{};
  Span keys_[tile::kThreadRows]{};
  std::uint32_t token_bit_[tile::kThreadRows]{};
  float score_scale_[tile::kThreadRows]{};
  float value_scale_ = 1;

  tile::Accumulator<S::kHeadDim> out_{};
  float maximum_[tile::kThreadRows] = {-kInfinity, -kInfinity};
  float sum_[tile::kThreadRows]{};  // over this lane's columns
  tile::ValueGain value_gain_;
};

}  // namespace foveal::gpu::paged::decode::sm80
