// Which queries meet which keys, under `causal` and `window`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/attention_problem.h"
#include "core/score_options.h"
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

// Positions among the keys, from `begin` up to `end`. They may lie far outside the sequence.
struct Reach {
  std::int64_t begin;
  std::int64_t end;

  // An edge far outside the keys acts like one just outside, which fits an int.
  [[nodiscard]] constexpr Span clamped(int low, int high) const {
    return {static_cast<int>(std::clamp<std::int64_t>(begin, low, high)),
            static_cast<int>(std::clamp<std::int64_t>(end, low, high))};
  }
};

// From the start of the window of the query at `position` to the end of the last query's.
// It is always inlined so that cpu/simd may call it.
[[gnu::always_inline]] constexpr Reach window_at(const ScoreOptions& options, std::int64_t position,
                                                 int queries = 1) {
  return {position - options.window_left, position + options.window_right + queries};
}

// The most keys that so many neighbouring queries see between them, if the keys never run out.
constexpr std::int64_t most_keys_seen(const ScoreOptions& options, std::int64_t queries) {
  return options.window_left + options.window_right + queries;
}

// For the decode kernels, which work out their causal windows in 32 bits.
constexpr int narrow_window_left(const ScoreOptions& options) {
  return static_cast<int>(
      std::min<std::int64_t>(options.window_left, std::numeric_limits<int>::max()));
}

constexpr bool has_window(const AttentionProblem& problem) {
  return problem.options.window_left < kUnbounded || problem.options.window_right < kUnbounded;
}

// Those of the sequence's keys that some of the queries see.
constexpr TokenRange keys_in_window(const AttentionProblem& problem, const Sequence& sequence,
                                    TokenRange queries) {
  const Span keys = window_at(problem.options, sequence.q_offset + queries.first, queries.count)
                        .clamped(0, sequence.keys.count);
  return {keys.begin, keys.size()};
}

// From the sequence's live queries towards its keys.
constexpr Band band_of(const AttentionProblem& problem, const Sequence& sequence) {
  const Reach first = window_at(problem.options, sequence.q_offset);
  const auto [low, high] =
      Reach{first.begin, first.end - 1}.clamped(-sequence.live_queries, sequence.keys.count);
  return {low, high};
}

}  // namespace foveal
