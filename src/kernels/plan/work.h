// The choices that every planner makes, from shapes alone. Each brings its own costs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal::gpu::plan {

using Count = std::int64_t;

// A sequence's tokens: exact for a plain batch, and the mean for a varlen one.
constexpr Count typical_tokens(const AttentionProblem& problem, const IndexVector& offsets,
                               Count tokens) {
  return offsets.present() ? ceil_div<Count>(tokens, std::max(problem.batch, 1)) : tokens;
}

// GQA: how many of a group's query heads share a tile. It is the divisor of the group, up to
// `most`, with the least `cost`; of equals, the largest.
template <class Cost>
constexpr int packed_heads(int group, int most, const Cost& cost) {
  int best = 1;
  for (int packed = 2; packed <= std::min(group, most); ++packed) {
    if (group % packed == 0 && cost(packed) <= cost(best)) best = packed;
  }
  return best;
}

constexpr int most_packed_heads(int group, int most) {
  return packed_heads(group, most, [](int /*packed*/) { return 0; });
}

// Whether a prefill kernel may get single tokens among long sequences. Their time is that of
// reading their keys, once for each tile of heads.
constexpr bool hides_decodes(const AttentionProblem& problem) {
  return problem.batch_invariant && problem.cu_seqlens_q.present();
}

// Split-KV, and its like: several blocks share the steps of one item.
struct Splitting {
  Count items = 1;
  Count steps = 1;  // of one item
  Count most = std::numeric_limits<int>::max();

  // As many splits as make up to `blocks` blocks, of at least `least_steps` each.
  [[nodiscard]] constexpr int to_fill(Count blocks, Count least_steps = 1) const {
    return static_cast<int>(
        std::max<Count>(std::min({blocks / items, steps / least_steps, most}), 1));
  }
};

// Only the device knows these lengths. They may be far from equal, and then small items balance.
constexpr bool has_ragged_keys(const AttentionProblem& problem) {
  return problem.kv_lens.present() || problem.cu_seqlens_k.present();
}

constexpr Count state_bytes(const AttentionProblem& problem) {
  return problem.out_shape().rows() * problem.value_dim * Count{sizeof(float)};
}

// The partial states take no more memory than the keys and values.
inline Count most_splits(const AttentionProblem& problem) {
  return problem.k_shape().rows() * (problem.head_dim + problem.value_dim) *
         size_of(problem.k.dtype) / state_bytes(problem);
}

// Units, such as heads, go in order for L2's sake. But uneven items should end longest first, so
// the last units' are interleaved: this many, which have about `tail_items` between them.
template <class Int>
constexpr int tail_units(bool uneven, Int tail_items, Int units, Int unit_items) {
  const Int wanted = uneven ? ceil_div(tail_items, unit_items) : 1;
  return static_cast<int>(wanted < units ? wanted : units);
}

}  // namespace foveal::gpu::plan
