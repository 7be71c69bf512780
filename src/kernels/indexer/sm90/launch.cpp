#include "kernels/indexer/launch.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/indexer/params.h"

namespace foveal::gpu::indexer {
namespace {

void launch(const SelectProblem& problem, const Call& call) {
  select(problem, call, sm90::launch_score);
}

using enum Needs;

}  // namespace

const Route<SelectProblem> kSm90{"indexer/sm90", varlen | prefix_lens | scores | fp8, nullptr,
                                 launch};

}  // namespace foveal::gpu::indexer
