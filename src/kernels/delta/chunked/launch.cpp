#include "kernels/delta/chunked/launch.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/support/alignment.h"
#include "kernels/support/clipping_map.h"
#include "kernels/support/scratch.h"

namespace foveal::gpu::delta::chunked {
namespace {

// Cutting finer than this saves less time than the two more launches take.
constexpr int kMinPieceTokens = 160;

RowsShape shape_of(const DeltaProblem& problem, int heads, int width) {
  return {problem.packed() ? 1 : problem.sequences, problem.tokens, heads, width};
}

// The cut with the shortest walk whose blocks all run at once, in both passes.
Cut choose_cut(const DeltaProblem& problem, int multiprocessors) {
  Cut best{};
  if (problem.value_dim > kBlockValues) return best;
  const int head_blocks = multiprocessors / (problem.sequences * problem.value_heads);
  double shortest = 1;
  for (int middle = 1; 2 * middle + 1 <= head_blocks; ++middle) {
    for (const int pieces : {1, (head_blocks - 1) / middle}) {
      const Cut cut{middle, pieces};
      const double walk = (pieces + 1.0) / cut.pieces();
      if (walk < shortest && problem.tokens / cut.pieces() >= kMinPieceTokens) {
        best = cut;
        shortest = walk;
      }
    }
  }
  return best;
}

StatePool scratch_pool(const Params& params, int rows, const Context& context) {
  const DeltaProblem& problem = params.problem;
  const int slots = problem.sequences * params.cut.later_pieces();
  const std::int64_t head_stride = std::int64_t{rows} * problem.key_dim;
  const std::int64_t slot_stride = head_stride * problem.value_heads;
  return {scratch<float>(context, slots * slot_stride),
          DType::float32,
          slots,
          slot_stride,
          head_stride,
          problem.key_dim,
          1};
}

}  // namespace

bool suits(const DeltaProblem& problem) {
  const int longest = problem.packed() ? problem.tokens - problem.sequences + 1 : problem.tokens;
  const std::int64_t blocks = std::int64_t{problem.sequences} * problem.value_heads * 2;
  return longest > kChunkTokens && blocks > 0 && blocks <= std::numeric_limits<int>::max() &&
         problem.q.dtype != DType::float32 && problem.out.dtype == problem.q.dtype &&
         problem.key_dim <= kMaxKeyDim && problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0 &&
         !problem.beta_per_channel && !problem.step_states.present() &&
         is_mappable(problem.out, shape_of(problem, problem.value_heads, problem.value_dim));
}

void launch(const DeltaProblem& problem, int multiprocessors, const Context& context) {
  const auto map = [&](const Rows& rows, int heads, int width) {
    const RowsShape shape = shape_of(problem, heads, width);
    return clipping_map(mappable(rows, shape, context), shape, kChunkTokens);
  };
  Params params{.q_map = map(problem.q, problem.heads, problem.key_dim),
                .k_map = map(problem.k, problem.heads, problem.key_dim),
                .v_map = map(problem.v, problem.value_heads, problem.value_dim),
                .out_map = map(problem.out, problem.value_heads, problem.value_dim),
                .problem = problem,
                .cut = choose_cut(problem, multiprocessors)};
  if (problem.gate.per_channel)
    params.gate_map = map(problem.g, problem.value_heads, problem.key_dim);

  const auto run = [&](Pass pass, int head_blocks) {
    params.pass = pass;
    params.head_blocks = head_blocks;
    problem.gate.per_channel ? launch_pass<true>(params, context.stream)
                             : launch_pass<false>(params, context.stream);
  };
  if (params.cut.pieces() == 1) return run(Pass::whole, ceil_div(problem.value_dim, kBlockValues));

  params.starts = scratch_pool(params, problem.value_dim, context);
  params.transitions = scratch_pool(params, problem.key_dim, context);
  run(Pass::opening, 2 * params.cut.middle_segments + 1);
  launch_compose(params, context.stream);
  run(Pass::closing, params.cut.later_pieces());
}

}  // namespace foveal::gpu::delta::chunked
