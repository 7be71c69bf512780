// What `causal` and `window` leave of a sequence's keys.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/attention_problem.h"
#include "core/views.h"

namespace foveal {

constexpr bool has_window(const AttentionProblem& problem) {
  return problem.window_left < kUnbounded || problem.window_right < kUnbounded;
}

// From the start of the first query's window to the end of the last one's.
constexpr TokenRange keys_in_window(const AttentionProblem& problem, const Sequence& sequence,
                                    TokenRange queries) {
  const auto clamped = [&](std::int64_t key) {
    return static_cast<int>(std::clamp<std::int64_t>(key, 0, sequence.keys.count));
  };
  const std::int64_t position = sequence.q_offset + queries.first;
  const int first = clamped(position - problem.window_left);
  return {first, clamped(position + queries.count + problem.window_right) - first};
}

}  // namespace foveal
