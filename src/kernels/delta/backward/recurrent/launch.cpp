#include "kernels/delta/backward/launch.h"

#include <cstdint>

#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/tile_slots.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/needs.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"
#include "kernels/delta/backward/recurrent/params.h"

namespace foveal::gpu::delta::backward {
namespace recurrent {
namespace {

Params plan(const DeltaBackwardProblem& problem, const Context& context) {
  const DeltaProblem& forward = problem.forward;
  const auto floats = [&](std::int64_t count) {
    return count > 0 ? scratch<float>(context, count) : nullptr;
  };
  const auto operand = [&](int heads, int width) {
    return scratch_rows(context, DType::float32,
                        {value_rows(forward).batch, forward.tokens, heads, width});
  };
  const TileSlots pieces(forward.cu_seqlens, forward.sequences, forward.tokens, kPieceTokens);
  const std::int64_t terms = pieces.count() * forward.value_heads * gate_width(forward);
  return {.problem = problem,
          .scans = allocate_scans(forward, floats),
          .queries = operand(forward.heads, forward.key_dim + 1),
          .keys = operand(forward.heads, forward.key_dim + 1),
          .decays = operand(forward.value_heads, gate_width(forward)),
          .pieces = pieces,
          .a_log_terms = floats(problem.d_a_log != nullptr ? terms : 0),
          .dt_bias_terms = floats(problem.d_dt_bias != nullptr ? terms : 0)};
}

void launch(const DeltaBackwardProblem& problem, const Call& call) {
  const DeltaProblem& forward = problem.forward;
  const Context& context = call.context;
  const bool has_tokens = forward.sequences > 0 && forward.tokens > 0;
  const Params params = has_tokens ? plan(problem, context) : Params{.problem = problem};

  if (has_tokens) prepare_operands(params, context.stream);
  if (forward.sequences > 0) scan_both_ways(params, context.stream);
  if (has_tokens) {
    find_value_gradients(params, context.stream);
    find_key_gradients(params, context.stream);
  }
  const std::int64_t pieces = params.pieces.count();
  const int gates = gate_width(forward);
  if (problem.d_a_log != nullptr) {
    add_lines(params.a_log_terms, forward.value_heads, gates * pieces, problem.d_a_log, context);
  }
  if (problem.d_dt_bias != nullptr) {
    add_lines(params.dt_bias_terms, forward.value_heads * gates, pieces, problem.d_dt_bias,
              context);
  }
}

}  // namespace
}  // namespace recurrent

const Route<DeltaBackwardProblem> kRecurrent{
    "delta/backward/recurrent",
    Needs::varlen | Needs::activations | Needs::channel_decay | Needs::channel_beta | Needs::fp32,
    nullptr, recurrent::launch};

}  // namespace foveal::gpu::delta::backward
