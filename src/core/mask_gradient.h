// How both back ends cut the gradient of an additive mask. A unit is a tile of the gradient, and
// its steps are the tiles of scores that add up to it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/fail.h"
#include "foveal/error.h"

namespace foveal {

struct ScoreAxes {
  int batch = 0;
  int head = 0;
  int query = 0;
  int key = 0;

  [[nodiscard]] constexpr std::int64_t product() const {
    return std::int64_t{batch} * head * query * key;
  }

  // Of a place, in a contiguous array with these extents.
  [[nodiscard]] constexpr std::int64_t offset(const ScoreAxes& place) const {
    return ((std::int64_t{place.batch} * head + place.head) * query + place.query) * key +
           place.key;
  }
};

constexpr std::int64_t offset_in(const MaskGradient& d_mask, const ScoreAxes& place) {
  return d_mask.strides.offset(place.batch, place.query, place.head) +
         place.key * d_mask.key_stride;
}

constexpr ScoreAxes extents_of(const MaskGradient& d_mask, const AttentionProblem& problem) {
  const auto kept = [](std::int64_t stride, int extent) { return stride != 0 ? extent : 1; };
  return {kept(d_mask.strides.batch, problem.batch), kept(d_mask.strides.head, problem.heads),
          kept(d_mask.strides.token, problem.q_tokens), kept(d_mask.key_stride, problem.kv_tokens)};
}

// Numbers the tiles of a box of scores, with keys fastest.
class ScoreTiles {
 public:
  ScoreTiles(const ScoreAxes& extents, int tile_queries, int tile_keys)
      : heads_(std::max(extents.head, 1)),
        query_tiles_(std::max(ceil_div(extents.query, tile_queries), 1)),
        key_tiles_(std::max(ceil_div(extents.key, tile_keys), 1)),
        tile_queries_(tile_queries),
        tile_keys_(tile_keys) {
    const double count = static_cast<double>(extents.batch) * extents.head *
                         ceil_div(extents.query, tile_queries) * ceil_div(extents.key, tile_keys);
    if (count > std::numeric_limits<int>::max()) {
      fail(ErrorKind::not_implemented, "d_mask needs ", count,
           " tiles of scores, but a call takes fewer than 2^31");
    }
    count_ = static_cast<int>(count);
  }

  [[nodiscard]] constexpr int count() const { return count_; }

  // A tile's first score, counted from `origin`.
  [[nodiscard]] constexpr ScoreAxes first_of(int index, const ScoreAxes& origin = {}) const {
    const int line = index / key_tiles_;
    const int plane = line / query_tiles_;
    return {origin.batch + plane / heads_, origin.head + plane % heads_,
            origin.query + line % query_tiles_ * tile_queries_,
            origin.key + index % key_tiles_ * tile_keys_};
  }

 private:
  Divisor heads_;
  Divisor query_tiles_;
  Divisor key_tiles_;
  int tile_queries_;
  int tile_keys_;
  int count_ = 0;
};

struct MaskGradientTiles {
  MaskGradientTiles(const BackwardProblem& problem, int tile_queries, int tile_keys)
      : extents(extents_of(problem.d_mask, problem.attention)),
        units(extents, tile_queries, tile_keys),
        steps(summed(problem.attention), tile_queries, tile_keys) {}

  ScoreAxes extents;  // of the gradient
  ScoreTiles units;
  ScoreTiles steps;  // counted from a unit's first score

 private:
  [[nodiscard]] ScoreAxes summed(const AttentionProblem& problem) const {
    return {problem.batch / extents.batch, problem.heads / extents.head,
            problem.q_tokens / extents.query, problem.kv_tokens / extents.key};
  }
};

}  // namespace foveal
