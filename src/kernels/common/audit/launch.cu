#include "kernels/common/audit/launch.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/delta_problem.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "kernels/common/audit/blocks.cuh"
#include "kernels/common/audit/delta.cuh"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/audit/team.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::audit {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kBlocksPerSm = 4;
constexpr int kWarpEntries = 16 * tile::kWarpThreads;  // of one long list

struct Attention {
  AttentionProblem problem;
  Sequences sequences;
};

FOVEAL_DEVICE void check(const Attention& attention, const Log& log, const Team& team) {
  check(attention.sequences, team);
  check_pattern(attention.problem, log, team);
}

template <class Problem>
struct AuditParams {
  Problem problem;
  Log log;
  Start start;
};

template <class Problem>
FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void audit_kernel(const FOVEAL_GRID_CONSTANT AuditParams<Problem> params) {
  if (params.start == Start::late) arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  check(params.problem, params.log,
        {arch::block_index() * kWarps + tile::warp_index(), arch::block_count() * kWarps});
  // So that this kernel cannot end before the one ahead of it.
  if (arch::block_index() == 0) arch::wait_for_previous_kernel();
}

template <class Problem>
void launch_warps(const Problem& problem, std::int64_t warps, const Queue& queue) {
  if (!queue.log.present()) return;
  const std::int64_t blocks = std::clamp<std::int64_t>(ceil_div<std::int64_t>(warps, kWarps), 1,
                                                       kBlocksPerSm * queue.num_sms);
  arch::launch<audit_kernel<Problem>>(
      {.blocks = static_cast<int>(blocks), .threads = kThreads, .overlap_previous = true},
      queue.stream, AuditParams<Problem>{problem, queue.log, queue.start});
}

}  // namespace

void launch(const AttentionProblem& problem, const Queue& queue) {
  const BlockPattern& pattern = problem.blocks;
  const std::int64_t entries = std::int64_t{problem.batch} + pattern.columns +
                               (pattern.indptr.present() ? pattern.rows + pattern.list_length : 0);
  launch_warps(Attention{problem, sequences_of(problem, queue.log)},
               lists_shape(problem).rows() + entries / kWarpEntries, queue);
}

void launch(const VideoProblem& problem, const Queue& queue) {
  launch_warps(problem, lists_shape(problem.attention).rows(), queue);
}

void launch(const PagedProblem& problem, const Queue& queue) {
  const PagedBatch& batch = problem.batch;
  launch_warps(problem,
               problem.lists.present()
                   ? batch.tokens
                   : std::int64_t{batch.requests} * ceil_div(batch.table_columns, kWarpEntries),
               queue);
}

void launch(const DeltaProblem& problem, const Queue& queue) {
  launch_warps(problem, warps_for(problem), queue);
}

}  // namespace foveal::gpu::audit
