// How a call is cut into passes, from its shapes alone.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/launch.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/partials.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::paged::topk_prefill {

struct Layout {
  int head_dim = 0;  // of the kernels
  int pack_heads = 0;
  int packs = 0;
  std::int64_t counters = 0;
  std::int64_t partial_bytes = 0;
  int range_tokens = 0;  // 0 if not even one token fits
  int pass_packs = 0;
};

// For a problem with tokens, requests and entries.
inline Layout choose_layout(const PagedProblem& problem, const Limits& limits) {
  using Count = std::int64_t;
  constexpr Count kFewestCounters = 1 << 15;  // to spread a short context's over many cache lines
  constexpr Count kEdgeBytes = sizeof(Link) + sizeof(Edge) + sizeof(Run);
  const auto even_part = [](int whole, Count most) {
    return static_cast<int>(ceil_div<Count>(whole, ceil_div<Count>(whole, most)));
  };

  Layout layout{.head_dim = problem.head_dim <= kSmallHead ? kSmallHead : kLargeHead};
  const int group_heads = problem.heads / problem.kv_heads;
  layout.pack_heads =
      plan::packed_heads(group_heads, kTileRows, [](int packed) { return -packed; });
  layout.packs = problem.heads / layout.pack_heads;

  const Count columns = Count{problem.batch.requests} * problem.batch.table_columns;
  if (columns > limits.scratch_bytes / layout.packs) return layout;
  layout.counters = static_cast<Count>(
      std::bit_ceil(static_cast<std::uint64_t>(std::max(columns * layout.packs, kFewestCounters))));

  // For one token; the first two also for one pack.
  const Count row_bytes = partial_row_bytes(layout.head_dim);
  const Count partial_bytes = row_bytes * layout.pack_heads * problem.lists.length;
  const Count query_bytes = Count{2} * layout.pack_heads * problem.head_dim;
  const Count plan_bytes = kEdgeBytes * layout.packs * problem.lists.length;

  const Count room = limits.scratch_bytes - layout.counters * Count{sizeof(std::uint32_t)};
  const Count tokens =
      std::min(room / (partial_bytes + plan_bytes), limits.query_bytes / query_bytes);
  if (tokens <= 0) return layout;
  layout.range_tokens = even_part(problem.batch.tokens, tokens);
  layout.pass_packs =
      even_part(layout.packs, std::min((room / layout.range_tokens - plan_bytes) / partial_bytes,
                                       limits.query_bytes / layout.range_tokens / query_bytes));
  layout.partial_bytes =
      round_up(partial_bytes * layout.range_tokens * layout.pass_packs, row_bytes * kGroupRows);
  return layout;
}

}  // namespace foveal::gpu::paged::topk_prefill
