#include "kernels/delta/launch.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "kernels/common/route.h"
#include "kernels/common/sm90/clipping_map.h"
#include "kernels/delta/chunked/launch.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/sm90/params.h"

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
                            params};
  const bool per_channel = problem.gate.per_channel;
  if (per_channel) mapped.gate_map = map(problem.g, problem.value_heads, problem.key_dim);
  using sm90::launch_mapped;
  if (params.reverse) {
    (per_channel ? launch_mapped<true, true> : launch_mapped<false, true>)(mapped, stream);
  } else {
    (per_channel ? launch_mapped<true, false> : launch_mapped<false, false>)(mapped, stream);
  }
}

void launch_sm90(const DeltaProblem& problem, const Call& call) {
  launch(problem, call, sm90::kKernels);
}

using enum Needs;

}  // namespace

const Kernels sm90::kKernels{launch_pass, kMostPairedKeys};

const Route<DeltaProblem> kSm90{"delta/chunked/sm90",
                                varlen | activations | channel_decay | state_slots | chunk_states,
                                fits, launch_sm90};

}  // namespace foveal::gpu::delta::chunked
