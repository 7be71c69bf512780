#include "kernels/forward/sm90/dense/launch.h"

#include <algorithm>
#include <cstdint>

#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/paged/as_attention.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/prefill/launch.h"

namespace foveal::gpu::paged::prefill {
namespace {

// The dense kernel loses less between its items, which counts if they are many and all prefill.
bool is_long_prefill(const PagedProblem& problem, const Target& target) {
  constexpr int kLeastTokens = 1024;  // for each request
  constexpr int kLeastSmRows = 8 * 128;
  const std::int64_t tokens = problem.batch.tokens;
  return tokens >= std::int64_t{kLeastTokens} * problem.batch.requests &&
         tokens * problem.heads >= std::int64_t{kLeastSmRows} * target.num_sms;
}

// The batch kernel pads such heads to 256, and its prefill then takes three times as long.
bool has_own_instance(const PagedProblem& problem) {
  const int widest = std::max(problem.head_dim, problem.value_dim);
  return widest > 128 && widest <= 192;
}

bool dense_fits(const PagedProblem& problem, const Target& target) {
  return (problem.batch_invariant || has_own_instance(problem) ||
          is_long_prefill(problem, target)) &&
         fits(problem, target) && dense::reads_cache(as_attention(problem), problem.batch);
}

using enum Needs;

}  // namespace

const Route<PagedProblem> kSm90{"paged/prefill/sm90",
                                causal | softcap | sinks | lse | keep_padding | window | varlen |
                                    prefix_lens | alibi | later_keys | value_dim | batch_invariant,
                                dense_fits, launch<dense::launch_paged>};

}  // namespace foveal::gpu::paged::prefill
