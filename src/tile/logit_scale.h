#pragma once

#include "core/arithmetic.h"
#include "core/attention_problem.h"

namespace foveal::tile {

// A logit is score * outer, or with a cap, tanh(score * inner) * outer.
struct LogitScale {
  float outer = 1;
  float outer_log2 = kLog2E;
  float inner = 0;  // 0 without a cap, which under a scale of 0 changes nothing

  static constexpr LogitScale of(const AttentionProblem& problem) {
    const float inner = problem.softcap > 0 ? problem.scale / problem.softcap : 0;
    const float outer = inner != 0 ? problem.softcap : problem.scale;
    return {outer, outer * kLog2E, inner};
  }

  [[nodiscard]] constexpr bool capped() const { return inner != 0; }
};

}  // namespace foveal::tile
