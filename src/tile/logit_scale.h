#pragma once

#include "core/arithmetic.h"
#include "core/score_options.h"

namespace foveal::tile {

// A logit is score * outer, or with a cap, tanh(score * inner) * outer.
struct LogitScale {
  float outer = 1;
  float outer_log2 = kLog2E;
  float inner = 0;  // 0 without a cap, which under a scale of 0 changes nothing

  static constexpr LogitScale of(const ScoreOptions& options) {
    const float inner = options.softcap > 0 ? options.scale / options.softcap : 0;
    const float outer = inner != 0 ? options.softcap : options.scale;
    return {outer, outer * kLog2E, inner};
  }

  [[nodiscard]] constexpr bool capped() const { return inner != 0; }

  // For scores that must first be multiplied by `factor`.
  [[nodiscard]] constexpr LogitScale times(float factor) const {
    if (capped()) return {outer, outer_log2, inner * factor};
    return {outer * factor, outer_log2 * factor};
  }
};

}  // namespace foveal::tile
