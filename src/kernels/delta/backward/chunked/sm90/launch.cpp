#include "kernels/delta/backward/launch.h"
#include "core/delta_backward_problem.h"
#include "kernels/common/route.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/chunked/launch.h"

namespace foveal::gpu::delta::backward::chunked {
namespace {

void launch_sm90(const DeltaBackwardProblem& problem, const Call& call) {
  launch(problem, call,
         {delta::chunked::sm90::kKernels, launch_gradients<true, true>,
          launch_gradients<false, true>, true});
}

}  // namespace

const Route<DeltaBackwardProblem> kSm90{"delta/backward/chunked/sm90",
                                        Needs::varlen | Needs::activations | Needs::channel_decay,
                                        fits, launch_sm90};

}  // namespace foveal::gpu::delta::backward::chunked
