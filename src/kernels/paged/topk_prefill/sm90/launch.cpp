#include "kernels/paged/launch.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/paged/topk_prefill/launch.h"

namespace foveal::gpu::paged::topk_prefill {
namespace {

void launch_sm90(const PagedProblem& problem, const Call& call) {
  launch(problem, kSm90Kernels, call);
}

using enum Needs;

}  // namespace

const Route<PagedProblem> kSm90{
    "paged/topk_prefill/sm90",
    causal | softcap | sinks | lse | keep_padding | varlen | prefix_lens | lists | fp8, fits,
    launch_sm90};

}  // namespace foveal::gpu::paged::topk_prefill
