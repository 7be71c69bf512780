// The softmax of a warp's 16 rows over one whole block of keys.
#pragma once

#include <algorithm>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/block_scales.cuh"
#include "kernels/paged/topk_prefill/partials.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/key_scales.cuh"
#include "tile/logit_scale.h"
#include "tile/logits.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill {

using BlockScores = tile::Accumulator<kListBlockKeys>;

// Hides the keys for which `is_hidden(key, bound)` holds. Each row has a bound of its own.
template <class Test>
FOVEAL_DEVICE void hide_keys(BlockScores& scores, const int (&bounds)[tile::kThreadRows],
                             const Test& is_hidden) {
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int bound = bounds[row] - tile::fragment_column();
#pragma unroll
    for (int i = 0; i < 2 * BlockScores::kGroups; ++i) {
      if (is_hidden(i / 2 * 8 + i % 2, bound)) scores.at(row, i / 2, i % 2) = -kInfinity;
    }
  }
}

FOVEAL_DEVICE void hide_later_keys(BlockScores& scores, const int (&ends)[tile::kThreadRows]) {
  if (std::min(ends[0], ends[1]) < kListBlockKeys) [[unlikely]] {
    hide_keys(scores, ends, [](int key, int end) { return key >= end; });
  }
}

FOVEAL_DEVICE void hide_earlier_keys(BlockScores& scores, const int (&firsts)[tile::kThreadRows]) {
  if (std::max(firsts[0], firsts[1]) > 0) [[unlikely]] {
    hide_keys(scores, firsts, [](int key, int first) { return key < first; });
  }
}

class BlockSoftmax {
 public:
  FOVEAL_DEVICE BlockSoftmax(const BlockScales& k_scales, const BlockScales& v_scales)
      : k_scales_(k_scales),
        v_scales_(v_scales),
        k_varies_(k_scales.varies),
        v_varies_(v_scales.varies),
        k_common_(k_scales.common),
        v_common_(v_scales.common) {}

  // `hide()` masks the scores, once they have been scaled and capped.
  template <class Weights, class Hide>
  FOVEAL_DEVICE void weigh(Weights& weights, BlockScores& scores, const tile::LogitScale& scale,
                           const Hide& hide) {
    if (k_varies_) [[unlikely]] {
      tile::scale_keys(&scores, k_scales_);
    }
    const float slope = tile::to_logits<tile::LogBase::kTwo>(
        scores, scale.times(k_common_), scale.capped(), false, tile::NoPlace{});
    hide();
    exponents_ = find_exponents(scores, slope);
    if (v_varies_) [[unlikely]] {
      exponentiate<true>(weights, scores);
    } else {
      exponentiate<false>(weights, scores);
    }
  }

  // For the row of the weights' product with the values. All lanes call it.
  [[nodiscard]] FOVEAL_DEVICE PartialScale partial_scale(int row) const {
    const float sum = tile::sum_over_lanes<tile::kRowLanes>(sums_[row]);
    return {exponents_.shift[row] + arch::log2(sum),
            sum == 0 ? 0 : arch::reciprocal(sum) * v_common_};
  }

 private:
  static constexpr int kSteps = kListBlockKeys / 16;

  // A row's weights are 2^(score * slope - shift).
  struct Exponents {
    float slope[tile::kThreadRows];
    float shift[tile::kThreadRows];
  };

  FOVEAL_DEVICE static Exponents find_exponents(BlockScores& scores, float slope) {
    Exponents found{{slope, slope}, {}};
    bool huge[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float maximum = arch::rounded_product(scores.row_max(row), slope);
      found.shift[row] = tile::shift_for(maximum);
      huge[row] = arch::abs(found.shift[row]) > tile::kLargestFusedShift;
    }
    if (arch::any_lane(huge[0] || huge[1])) [[unlikely]] {
      scores.scale_rows({huge[0] ? slope : 1, huge[1] ? slope : 1});
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) found.slope[row] = huge[row] ? 1 : slope;
    }
    return found;
  }

  template <bool ScalesVary, class Weights>
  FOVEAL_DEVICE void exponentiate(Weights& weights, const BlockScores& scores) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto factors =
          ScalesVary ? v_scales_.of_step(step) : tile::Vector<float, 4>{{1, 1, 1, 1}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2;
        const int group = 2 * step + i / 2;
        const auto weight = [&](int side) {
          return arch::exp2(arch::fma(scores.at(row, group, side), exponents_.slope[row],
                                      -exponents_.shift[row]));
        };
        const float left = weight(0);
        const float right = weight(1);
        sums_[row] = (group == 0 ? left : sums_[row] + left) + right;
        weights.set(row, group, left * factors.elements[i / 2 * 2],
                    right * factors.elements[i / 2 * 2 + 1]);
      }
    }
  }

  const BlockScales& k_scales_;
  const BlockScales& v_scales_;
  bool k_varies_;
  bool v_varies_;
  float k_common_;
  float v_common_;
  Exponents exponents_{};
  float sums_[tile::kThreadRows]{};  // over this thread's columns, without the values' scales
};

}  // namespace foveal::gpu::paged::topk_prefill
