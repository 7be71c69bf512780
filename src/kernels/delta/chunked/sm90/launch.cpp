#include "kernels/delta/launch.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "kernels/common/route.h"
#include "kernels/common/sm90/clipping_map.h"
#include "kernels/delta/chunked/launch.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/plan.h"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/recurrent/access.h"

namespace foveal::gpu::delta::chunked {
namespace {

void launch_pass(const Params& params, void* stream) {
  const DeltaProblem& problem = params.problem;
  const auto map = [&](const Rows& rows, int heads, int width) {
    return clipping_map(rows, shape_of(problem, heads, width), kChunkTokens);
  };
  sm90::MappedParams mapped{{.q_map = map(problem.q, problem.heads, problem.key_dim),
                             .k_map = map(problem.k, problem.heads, problem.key_dim),
                             .v_map = map(problem.v, problem.value_heads, problem.value_dim),
                             .out_map = map(problem.out, problem.value_heads, problem.value_dim)},
                            params,
                            streams_of(problem),
                            common_access(problem)};
  const bool per_channel = problem.gate.per_channel;
  if (per_channel) mapped.gate_map = map(problem.g, problem.value_heads, problem.key_dim);
  using sm90::launch_mapped;
  if (params.reverse) {
    (per_channel ? launch_mapped<true, true> : launch_mapped<false, true>)(mapped, stream);
  } else {
    (per_channel ? launch_mapped<true, false> : launch_mapped<false, false>)(mapped, stream);
  }
}

// The times were measured on an H100. Wider heads are planned as on any other card.
void describe(const Params& params, Work& work) {
  const DeltaProblem& problem = params.problem;
  if (problem.key_dim > sm90::kMostPairedKeys) return;
  work.map_tasks = 1;
  work.chunk_time = problem.gate.per_channel ? 1.05F : 0.75F;
  work.map_time = 1.25F;
  work.map_start = 6;
  if (problem.value_dim > kHalfValues) work.half_time = 0.76F;
  if (!params.saves() && common_access(problem) != PoolAccess::scattered) work.few_tokens = 4;
}

void launch_sm90(const DeltaProblem& problem, const Call& call) {
  launch(problem, call, sm90::kKernels);
}

using enum Needs;

}  // namespace

const Kernels sm90::kKernels{launch_pass, describe};

const Route<DeltaProblem> kSm90{"delta/chunked/sm90",
                                varlen | activations | channel_decay | state_slots | chunk_states,
                                fits, launch_sm90};

}  // namespace foveal::gpu::delta::chunked
