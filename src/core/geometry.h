// Which queries meet which keys, under `causal` and `window`.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/attention_problem.h"
#include "core/views.h"

namespace foveal {

// Positions in a sequence, from `begin` up to `end`.
struct Span {
  int begin = 0;
  int end = 0;

  [[nodiscard]] constexpr int size() const { return end - begin; }

  [[nodiscard]] constexpr Span within(Span bounds) const {
    const int first = std::clamp(begin, bounds.begin, bounds.end);
    return {first, std::clamp(end, first, bounds.end)};
  }
};

// Position a of one side meets position b of the other if b - a is from `low` to `high`.
struct Band {
  int low = 0;
  int high = 0;

  [[nodiscard]] constexpr Band reversed() const { return {-high, -low}; }

  // Those that meet some of `from`.
  [[nodiscard]] constexpr Span reach(Span from) const {
    return from.size() > 0 ? Span{from.begin + low, from.end + high} : Span{};
  }

  // Those that meet all of `from`. The span may be inverted.
  [[nodiscard]] constexpr Span common_reach(Span from) const {
    return {from.end - 1 + low, from.begin + high + 1};
  }
};

constexpr bool has_window(const AttentionProblem& problem) {
  return problem.options.window_left < kUnbounded || problem.options.window_right < kUnbounded;
}

// From the start of the first query's window to the end of the last one's.
constexpr TokenRange keys_in_window(const AttentionProblem& problem, const Sequence& sequence,
                                    TokenRange queries) {
  const auto clamped = [&](std::int64_t key) {
    return static_cast<int>(std::clamp<std::int64_t>(key, 0, sequence.keys.count));
  };
  const std::int64_t position = sequence.q_offset + queries.first;
  const int first = clamped(position - problem.options.window_left);
  return {first, clamped(position + queries.count + problem.options.window_right) - first};
}

}  // namespace foveal
