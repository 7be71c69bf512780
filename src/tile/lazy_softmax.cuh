// A softmax that moves a row's reference only if one of that row's weights would grow too large. So
// its bits do not depend on the warp's other rows, nor on which of these functions ran.
#pragma once

#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/softmax.cuh"

namespace foveal::tile {

// How far a logit may lie above its reference. It is just over the logarithm of kLargestWeight.
template <class T>
inline constexpr float kLargestRise = std::is_same_v<T, BFloat16> ? 16.7F : 9.75F;

// Returns false, and leaves the softmax as it was, if some reference of the warp may have to move.
template <class T, int Columns>
FOVEAL_DEVICE bool weigh_in_place(OnlineSoftmax& softmax, Operand<T, Columns>& weights,
                                  const Accumulator<Columns>& scores, float scale) {
  float sums[kThreadRows];
  softmax.try_weigh<0, Operand<T, Columns>::kSteps>(weights, scores, Unchanged{},
                                                    {scale * kLog2E, scale * kLog2E}, sums);
  if (arch::any_lane(softmax.is_suspect<T>(sums[0]) || softmax.is_suspect<T>(sums[1])))
    return false;
  softmax.add(sums);
  return true;
}

// As OnlineSoftmax::weigh, which it equals if `exact`.
template <class T, int Columns>
FOVEAL_DEVICE void weigh_lazily(OnlineSoftmax& softmax, Operand<T, Columns>& weights,
                                Accumulator<Columns>& scores, float scale, bool exact,
                                float (&rescale)[kThreadRows]) {
  const float rise = exact ? 0 : kLargestRise<T>;
  const auto choose = [&](int row, float top) {
    return top - softmax.reference[row] > rise ? top : softmax.reference[row];
  };
  softmax.weigh_against(choose, weights, scores, scale, rescale);
}

}  // namespace foveal::tile
