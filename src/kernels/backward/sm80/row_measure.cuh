// The maximum and the sums of a row whose LSE is large; see core/large_lse.h.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/large_lse.h"
#include "core/views.h"
#include "kernels/backward/sinks.cuh"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/common/row_terms.cuh"
#include "kernels/common/row_terms.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

// Over one thread's columns, until `join_lanes`.
class RowMeasure {
 public:
  // `d_weight` is d_out . v.
  FOVEAL_DEVICE void add(float score, float logit, float d_weight) {
    raise_maximum(logit);
    const float weight = weight_of(logit);
    sum_ += weight;
    weighted_sum_ += weight * d_weight;
    largest_score_ = arch::max(largest_score_, arch::abs(score));
  }

  // The whole warp calls it.
  FOVEAL_DEVICE void join_lanes() {
    raise_maximum(tile::max_over_lanes<tile::kRowLanes>(maximum_));
    sum_ = tile::sum_over_lanes<tile::kRowLanes>(sum_);
    weighted_sum_ = tile::sum_over_lanes<tile::kRowLanes>(weighted_sum_);
    largest_score_ = tile::max_over_lanes<tile::kRowLanes>(largest_score_);
  }

  // Replaces the terms of an owned query, here and for the kernels that follow.
  FOVEAL_DEVICE void refine(PaddedTerm& refined, const Params& params, const Item& item,
                            int token) {
    const AttentionProblem& problem = params.problem;
    const auto at = [&](const RowScalars& scalars) -> float& {
      return scalars.data[item.owned.offset(scalars.strides, token)];
    };
    const float sink = sink_of(problem, item.owned.head);
    add(0, sink, 0);
    if (maximum_ == -kInfinity) return;

    const float lift = params.lifts.data != nullptr ? at(params.lifts) : 1;
    RowTerm term = lifted(refined.term, 1 / lift);
    const MeasuredRow row{{maximum_, arch::log2(sum_) * kLn2},
                          largest_score_ * arch::abs(problem.options.scale),
                          problem.head_dim};
    // Base 2 bounds the largest numbers, which only this comparison brings back.
    const float lse = term.lse2 == in_base_2(maximum_) ? maximum_ : term.lse2 * kLn2;
    const SoftmaxOutputs& given = problem.outputs;
    const RowDivisor divisor =
        given.row_sum.data == nullptr
            ? divisor_from_lse(row, lse)
            : divisor_from_statistics(row,
                                      {at(given.row_max), arch::log2(at(given.row_sum)) * kLn2});
    term.lse2 = in_base_2(divisor.log_sum);
    // The rounding of `out` would keep dS from summing to 0, which huge keys magnify.
    if (divisor.is_whole) {
      term.delta =
          weighted_sum_ / sum_ * lift - (params.d_lse.data != nullptr ? at(params.d_lse) : 0);
    }
    refined = {lifted(term, lift), maximum_};

    if (item.split != 0 || tile::fragment_column() != 0) return;
    params.streamed_terms.terms_of(item.owned.batch, item.owned.head)[item.owned.first + token] =
        refined;
    if (params.sink_shares.data != nullptr) {
      at(params.sink_shares) = -weight_of(sink) * arch::exp2(-term.lse2) * term.delta;
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE float weight_of(float logit) const {
    return logit == -kInfinity ? 0 : arch::exp2((logit - maximum_) * kLog2E);
  }

  FOVEAL_DEVICE void raise_maximum(float logit) {
    if (!(logit > maximum_)) return;
    const float factor = arch::exp2((maximum_ - logit) * kLog2E);
    sum_ *= factor;
    weighted_sum_ *= factor;
    maximum_ = logit;
  }

  float maximum_ = -kInfinity;
  float sum_ = 0;
  float weighted_sum_ = 0;
  float largest_score_ = 0;
};

}  // namespace foveal::gpu::backward::sm80
