// An estimate of a call's time from its shapes alone, by which both of Hopper's kernels for dense
// attention choose their items, and one is chosen over the other. Times are microseconds on an
// H100.
#pragma once

#include <algorithm>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/half.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::dense {

inline constexpr double kStartTime = 4;  // of a block

// A typical sequence: exact for a plain batch, the mean for a packed one.
struct Lengths {
  plan::Count queries;
  plan::Count keys;  // that one tile of queries can see, at most

  explicit Lengths(const AttentionProblem& problem)
      : queries(std::max<plan::Count>(
            plan::typical_tokens(problem, problem.cu_seqlens_q, problem.q_tokens), 1)),
        keys(std::min(plan::typical_tokens(problem, problem.cu_seqlens_k, problem.kv_tokens),
                      most_keys_seen(problem.options, std::min<plan::Count>(queries, 128)))) {}

  // Whether a window gives the tiles of queries unequal work. A few queries at the end of many
  // keys all see about as many.
  [[nodiscard]] bool are_uneven(const AttentionProblem& problem) const {
    return has_window(problem) && 4 * queries > keys;
  }
};

struct ItemShape {
  int tokens;
  int together_tokens;  // that visit the same tiles of keys
  int tile_keys;
  double tile_time;
  double item_time;  // besides its tiles
};

class Workload {
 public:
  Workload(const AttentionProblem& problem, int packed_heads)
      : lengths(problem),
        problem_(problem),
        units_(plan::Count{problem.batch} * (problem.heads / packed_heads)) {}

  [[nodiscard]] plan::Count items(int item_tokens) const {
    return std::max<plan::Count>(units_ * ceil_div<plan::Count>(lengths.queries, item_tokens), 1);
  }

  [[nodiscard]] double time(const ItemShape& shape, int splits, int blocks) const {
    const auto real = [](plan::Count count) { return static_cast<double>(count); };
    const auto time_of = [&](double tiles) { return tiles * shape.tile_time + shape.item_time; };
    const double longest =
        time_of(real(ceil_div<plan::Count>(lengths.keys, plan::Count{shape.tile_keys} * splits)));
    const plan::Count all = items(shape.tokens) * splits;
    double busy = real(ceil_div<plan::Count>(all, blocks)) * longest;
    if (lengths.are_uneven(problem_) || problem_.cu_seqlens_q.present()) {
      const bool packed = problem_.cu_seqlens_q.present();
      const double queries = real(lengths.queries);
      const double together = std::min<double>(shape.together_tokens, queries);
      const double all_keys =
          real(plan::typical_tokens(problem_, problem_.cu_seqlens_k, problem_.kv_tokens));
      const double seen =
          std::min(real(most_keys_seen(problem_.options, shape.together_tokens)),
                   has_window(problem_) ? all_keys - (queries - together) / 2 : all_keys);
      const double mean = time_of(std::max(seen, 0.0) / (shape.tile_keys * splits) + 0.5);
      const double count =
          packed ? real(units_) * (queries / shape.tokens + 0.5) * splits : real(all);
      busy = std::max(longest, mean * (count / blocks + 0.3));
    }
    constexpr double kBytesPerMicrosecond = 3e6;
    const double memory = real(plan::Count{problem_.batch} * problem_.kv_heads * lengths.keys) *
                          (problem_.head_dim + problem_.value_dim) * size_of(problem_.k.dtype) /
                          kBytesPerMicrosecond;
    // Neither hides all of the other.
    return kStartTime + std::max(busy, memory) + 0.1 * std::min(busy, memory);
  }

  Lengths lengths;

 private:
  const AttentionProblem& problem_;
  plan::Count units_;
};

}  // namespace foveal::gpu::dense
