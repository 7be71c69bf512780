// From scores to logits, and the derivative of that. Every attention kernel goes through this file.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "tile/fragments.cuh"
#include "tile/logit_scale.h"
#include "tile/masks.cuh"
#include "tile/row_result.cuh"

namespace foveal::tile {

// A score's row in q, and its key, which counts from the sequence's first. A kernel passes
// `place(row, column)`, for its thread's row 0 or 1, and pays only where an option calls that.
struct ScorePlace {
  int batch;
  int token;
  int head;
  int key;
};

// From a kernel that cannot tell. Its route must declare no option that depends on the place.
struct NoPlace {};

// Transforms of one score, for the loops that weave them among their exponentials.
struct Unchanged {
  FOVEAL_DEVICE float operator()(float score) const { return score; }
};

struct Softcap {
  float inner;

  FOVEAL_DEVICE float operator()(float score) const { return arch::tanh(score * inner); }

  // The logit's derivative by the scaled score, from the transform's result.
  FOVEAL_DEVICE static float derivative(float capped) { return arch::fma(capped, -capped, 1); }
};

// Applies the cap if `capped`, and returns the positive factor that still turns the scores into
// logits, so that the softmax can fuse it with its shift. That is 1 if `whole`, as a bias needs.
template <LogBase Base = LogBase::kE, int Columns>
FOVEAL_DEVICE float to_logits(Accumulator<Columns>& scores, const LogitScale& scale, bool capped,
                              bool whole, const auto& /*place*/) {
  if (capped) scores.update(Softcap{scale.inner});
  const float& outer = Base == LogBase::kTwo ? scale.outer_log2 : scale.outer;
  if (whole || outer <= 0) [[unlikely]] {
    scores.update([&](float score) { return arch::rounded_product(score, outer); });
    return 1;
  }
  return outer;
}

// Adds ALiBi's term to a row of whole logits. `distance(group)` is from the row's position to the
// key of this thread's first column in that group of 8, or the other way round if keys are rows.
template <int Columns>
FOVEAL_DEVICE void add_alibi(Accumulator<Columns>& logits, int row, float slope,
                             const auto& distance) {
#pragma unroll
  for (int group = 0; group < Accumulator<Columns>::kGroups; ++group) {
    const float first = distance(group);
    logits.at(row, group, 0) = arch::fma(arch::abs(first), -slope, logits.at(row, group, 0));
    logits.at(row, group, 1) = arch::fma(arch::abs(first + 1), -slope, logits.at(row, group, 1));
  }
}

// For `add_alibi`, if the columns are adjacent tokens, and the tile's first is at `distance`.
FOVEAL_DEVICE auto distances_from(int distance) {
  const auto own = static_cast<float>(distance + fragment_column());
  return [own](int group) { return own + static_cast<float>(8 * group); };
}

// What the loops that weave a tile's exponentials add to a row's intercept, by this thread's column
// less its first.
struct Level {
  FOVEAL_DEVICE float operator()(float intercept, int /*row*/, int /*column*/) const {
    return intercept;
  }
};

// ALiBi's term in base 2, for a tile that lies to one side of each row's position. There it is
// linear, and costs a score one fused multiply-add.
struct Ramp {
  float steps[kThreadRows];
  float starts[kThreadRows];

  // `distance` is from the row's position to the tile's first key.
  FOVEAL_DEVICE void set(int row, float slope, int distance) {
    steps[row] = slope * (distance < 0 ? kLog2E : -kLog2E);
    starts[row] = static_cast<float>(distance + fragment_column());
  }

  FOVEAL_DEVICE float operator()(float intercept, int row, int column) const {
    return arch::fma(steps[row], static_cast<float>(column),
                     arch::fma(steps[row], starts[row], intercept));
  }
};

// `bias` points to the tile's first column. Only visible columns are read.
template <int Columns, class T>
FOVEAL_DEVICE void add_bias(Accumulator<Columns>& logits, int row, const VisibleColumns& visible,
                            const T* bias) {
  bias += fragment_column();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int group = 0; group < Accumulator<Columns>::kGroups; ++group) {
      T stored = hidden_bias<T>();
      if (visible.has(group, side)) stored = bias[8 * group + side];
      const float addend = arch::to_float(stored);
      float& logit = logits.at(row, group, side);
      logit = addend == -kInfinity ? addend : logit + addend;
    }
  }
}

// Whole logits for the backward pass, and their derivatives by the scaled scores.
// `multiply(factor)` scales the scores, with the rounding that the forward pass had.
template <int Columns, class Multiply>
FOVEAL_DEVICE void differentiate_logits(Accumulator<Columns>& scores,
                                        Accumulator<Columns>& derivatives, const LogitScale& scale,
                                        const auto& /*place*/, const Multiply& multiply) {
  const float outer = scale.outer;
  derivatives.update([](float /*unset*/) { return 1.0F; });
  if (scale.capped()) {
#pragma unroll
    for (int i = 0; i < Accumulator<Columns>::kValues; ++i) {
      scores.values[i] = Softcap{scale.inner}(scores.values[i]);
      derivatives.values[i] = Softcap::derivative(scores.values[i]);
    }
  }
  multiply(outer);
}

}  // namespace foveal::tile
