#include "kernels/delta/chunked/launch.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/merge_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/launch.h"

namespace foveal::gpu::delta::chunked {
namespace {

// Cutting finer than this saves less time than the two more launches take.
constexpr int kMinSliceTokens = 160;

// The cut with the shortest walk whose blocks all run at once, in both passes.
Cut choose_cut(const DeltaProblem& problem, int num_sms) {
  Cut best{};
  if (problem.value_dim > kBlockValues) return best;
  const int head_blocks = num_sms / (problem.sequences * problem.value_heads);
  double shortest = 1;
  for (int middle = 1; 2 * middle + 1 <= head_blocks; ++middle) {
    for (const int slices : {1, (head_blocks - 1) / middle}) {
      const Cut cut{middle, slices};
      const double walk = (slices + 1.0) / cut.slices();
      if (walk < shortest && problem.tokens / cut.slices() >= kMinSliceTokens) {
        best = cut;
        shortest = walk;
      }
    }
  }
  return best;
}

StatePool scratch_pool(const Params& params, int rows, const Context& context) {
  const DeltaProblem& problem = params.problem;
  const int slots = problem.sequences * params.cut.later_slices();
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

void launch_sm80(const DeltaProblem& problem, const Call& call) {
  launch(problem, call,
         problem.gate.per_channel ? sm80::launch_pass<true> : sm80::launch_pass<false>);
}

using enum Needs;

}  // namespace

const Route<DeltaProblem> kSm80{"delta/chunked/sm80",
                                varlen | activations | channel_decay | state_slots | chunk_states,
                                fits, launch_sm80};

bool fits(const DeltaProblem& problem, const Target& /*target*/) {
  const int longest = problem.packed() ? problem.tokens - problem.sequences + 1 : problem.tokens;
  const std::int64_t blocks = std::int64_t{problem.sequences} * problem.value_heads * 2;
  return longest > kChunkTokens && blocks > 0 && blocks <= std::numeric_limits<int>::max() &&
         problem.out.dtype == problem.q.dtype && problem.key_dim <= kMaxKeyDim &&
         problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0 &&

         is_mappable(problem.out, shape_of(problem, problem.value_heads, problem.value_dim));
}

void launch(const DeltaProblem& problem, const Call& call,
            void (*launch_pass)(const Params&, void*)) {
  const Context& context = call.context;
  Params params{.problem = problem, .cut = choose_cut(problem, call.target.num_sms)};
  trace::RouteScope::note_plan({{"slices", params.cut.slices()}});
  const auto align = [&](Rows& rows, int heads, int width) {
    rows = mappable(rows, shape_of(problem, heads, width), context);
  };
  align(params.problem.q, problem.heads, problem.key_dim);
  align(params.problem.k, problem.heads, problem.key_dim);
  align(params.problem.v, problem.value_heads, problem.value_dim);
  if (problem.gate.per_channel) align(params.problem.g, problem.value_heads, problem.key_dim);

  const auto run = [&](Pass pass, int head_blocks) {
    params.pass = pass;
    params.head_blocks = head_blocks;
    launch_pass(params, context.stream);
  };
  if (params.cut.slices() == 1) {
    run(Pass::whole, ceil_div(problem.value_dim, kBlockValues));
  } else {
    params.starts = scratch_pool(params, problem.value_dim, context);
    params.transitions = scratch_pool(params, problem.key_dim, context);
    run(Pass::opening, 2 * params.cut.middle_segments + 1);
    launch_compose(params, context.stream);
    run(Pass::closing, params.cut.later_slices());
  }
  audit::launch(problem, {call.log, audit::Start::early, call.target.num_sms, context.stream});
}

}  // namespace foveal::gpu::delta::chunked
