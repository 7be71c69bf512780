// Prefill with a list of blocks for each token.
#pragma once

#include <cstdint>

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/target.h"
#include "kernels/paged/topk_prefill/sm90/unions/params.h"

namespace foveal::gpu::paged::topk_prefill {

// What one pass over part of the tokens and heads may use.
struct Limits {
  std::int64_t scratch_bytes = 620'000'000;
  // A pass reads each query once for every entry, at random, so they should stay in L2, half of
  // which holds copies of the other half. But each range of tokens reads the cache again.
  std::int64_t query_bytes = 20 << 20;
};

bool suits(const PagedProblem& problem, const Limits& limits = {});

// Writes the rows of every request that has more than `short_rows` of them, but for those
// that `united` takes, and no other row. The queries and the output are as `mappable` leaves them.
void launch(const PagedProblem& problem, int short_rows, const Target& target,
            const Context& context, const Limits& limits = {}, const unions::Items& united = {});

}  // namespace foveal::gpu::paged::topk_prefill
