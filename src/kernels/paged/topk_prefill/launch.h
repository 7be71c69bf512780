// Prefill with a list of blocks for each token.
#pragma once

#include <cstdint>

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/route.h"
#include "kernels/common/target.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/union_params.h"

namespace foveal::gpu::paged::topk_prefill {

// What one pass over part of the tokens and heads may use.
struct Limits {
  std::int64_t scratch_bytes = 620'000'000;
  // A pass reads each query once for every entry, at random, so they should stay in L2, half of
  // which holds copies of the other half. But each range of tokens reads the cache again.
  std::int64_t query_bytes = 20 << 20;
  int short_rows = kShortRows;  // requests of at most this many are left alone
};

// Those of one architecture that multiply.
struct BlockKernels {
  void (*launch)(const BlockParams& params, int head_dim, void* stream);
  int resident_blocks;
};

BlockKernels sm80_kernels(const Target& target);
inline constexpr BlockKernels kSm90Kernels{sm90::launch_blocks, 1};

bool fits_within(const PagedProblem& problem, const Limits& limits);
bool fits(const PagedProblem& problem, const Target& target);

// Writes the rows of every long request, but for those that
// `united` takes, and no other row.
void launch_long(const PagedProblem& problem, const BlockKernels& kernels, int num_sms,
                 const Context& context, const Limits& limits = {},
                 const unions::Items& united = {});

// The same between the short requests and the audit, which makes a whole route.
void launch(const PagedProblem& problem, const BlockKernels& kernels, const Call& call);

}  // namespace foveal::gpu::paged::topk_prefill
