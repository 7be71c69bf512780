#include "kernels/forward/sm90/dense/launch.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/paged/as_attention.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/prefill/launch.h"

namespace foveal::gpu::paged::prefill {
namespace {

bool dense_fits(const PagedProblem& problem, const Target& target) {
  return fits(problem, target) && dense::reads_cache(as_attention(problem), problem.batch);
}

using enum Needs;

}  // namespace

const Route<PagedProblem> kSm90{"paged/prefill/sm90",
                                causal | softcap | sinks | lse | keep_padding | window | varlen |
                                    prefix_lens | alibi | later_keys | value_dim | batch_invariant,
                                dense_fits, launch<dense::launch_paged>};

}  // namespace foveal::gpu::paged::prefill
