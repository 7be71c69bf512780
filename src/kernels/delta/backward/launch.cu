#include "kernels/delta/backward/launch.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/views.h"
#include "kernels/common/audit/delta.cuh"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/route.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kBlocksPerSm = 4;

struct UnownedParams {
  DeltaBackwardProblem problem;
  audit::Log log;
};

FOVEAL_DEVICE void clear_row(const Rows& rows, int token, int head, int width) {
  for (int channel = tile::lane_index(); channel < width; channel += tile::kWarpThreads) {
    tile::store_as<1>(rows.data, rows.dtype, rows.strides.offset(0, token, head) + channel, {0.0F});
  }
}

FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void unowned_rows_kernel(const FOVEAL_GRID_CONSTANT UnownedParams params) {
  const DeltaBackwardProblem& problem = params.problem;
  const DeltaProblem& forward = problem.forward;
  const audit::Team team{arch::block_index() * kWarps + tile::warp_index(),
                         arch::block_count() * kWarps};
  audit::check<false>(forward, params.log, team);

  const TokenRange owned = forward.owned_tokens();
  const std::int64_t rows = std::int64_t{forward.tokens - owned.count} * forward.value_heads;
  team.each_to_a_warp(rows, [&](std::int64_t row) {
    const auto head = static_cast<int>(row % forward.value_heads);
    const auto unowned = static_cast<int>(row / forward.value_heads);
    const int token = unowned < owned.first ? unowned : unowned + owned.count;
    clear_row(problem.d_v, token, head, forward.value_dim);
    clear_row(problem.d_g, token, head, gate_width(forward));
    clear_row(problem.d_beta, token, head, beta_width(forward));
    if (head >= forward.heads) return;
    clear_row(problem.d_q, token, head, forward.key_dim);
    clear_row(problem.d_k, token, head, forward.key_dim);
  });
}

}  // namespace

void launch(const DeltaBackwardProblem& problem, const Call& call) {
  const DeltaProblem& forward = problem.forward;
  if (forward.sequences == 0 || forward.tokens == 0) {
    kRecurrent.run(problem, call.unaudited());
  } else {
    run(call.routes.delta_backward, problem, call.unaudited());
  }
  if (!forward.packed()) return;
  const std::int64_t blocks =
      std::clamp<std::int64_t>(ceil_div<std::int64_t>(value_rows(forward).rows(), kWarps), 1,
                               kBlocksPerSm * call.target.num_sms);
  arch::launch<unowned_rows_kernel>({static_cast<int>(blocks), kThreads}, call.context.stream,
                                    UnownedParams{problem, call.log});
}

}  // namespace foveal::gpu::delta::backward
