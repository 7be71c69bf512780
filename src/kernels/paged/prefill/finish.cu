// What is left of a call whose prefill kernel takes every request: the audit, and the padding rows.
// Neither needs that kernel's results, so they run beside it.
#include "kernels/paged/prefill/finish.h"

#include <algorithm>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/route.h"
#include "kernels/paged/padding.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::prefill {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * tile::kWarpThreads;

struct FinishParams {
  PagedProblem problem;
  audit::Log log;
  int padding_blocks;
};

FOVEAL_KERNEL(kThreads, 2) void finish_kernel(const FOVEAL_GRID_CONSTANT FinishParams params) {
  const int block = arch::block_index();
  arch::allow_next_kernel();
  audit::check(params.problem, params.log,
               {block * kWarps + tile::warp_index(), arch::block_count() * kWarps});
  if (block < params.padding_blocks)
    write_padding<kWarps>(params.problem, block, params.padding_blocks);
  // So that this kernel cannot end before the one ahead of it.
  if (block == 0) arch::wait_for_previous_kernel();
}

}  // namespace

void launch_finish(const PagedProblem& problem, const Call& call) {
  const int num_sms = call.target.num_sms;
  const FinishParams params{problem, call.log, padding_blocks(problem, num_sms)};
  const int audit_blocks = std::min(problem.batch.requests, num_sms);
  arch::launch<finish_kernel>({.blocks = std::max(params.padding_blocks, audit_blocks),
                               .threads = kThreads,
                               .overlap_previous = true},
                              call.context.stream, params);
}

}  // namespace foveal::gpu::paged::prefill
