// The chunked backward pass has three steps, and no atomics:
//   1. The forward scan saves the state before every 64th token, and the updates.
//   2. The same scan in reverse finds the state's gradient there, and d_v.
//   3. With those, each 64 tokens find their other gradients side by side; see kernel.cuh.
#include "kernels/delta/backward/launch.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <limits>

#include "core/arithmetic.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_saved.h"
#include "core/delta_scans.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/aligned_gradients.h"
#include "kernels/common/alignment.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/chunked/launch.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/records.h"

namespace foveal::gpu::delta::backward::chunked {
namespace {

// Its output goes to `spare`, and is not used.
BFloat16* save_again(DeltaProblem problem, const Rows& spare, const Call& call,
                     const Kernels& kernels) {
  problem.saved = scratch<BFloat16>(call.context, saved_size(problem));
  problem.out = spare;
  scan({.problem = problem, .saved = saved_squares(problem)}, call, kernels);
  return problem.saved;
}

ArrayLayout layout_of(const Rows& rows, int width, bool in_parts, bool has_key_heads = false) {
  const int bytes = size_of(rows.dtype);
  const auto chunks = [&](int elements) {
    return static_cast<std::uint16_t>(elements * bytes / kRowAlignment);
  };
  return {.data = static_cast<char*>(rows.data),
          .outer_bytes = rows.strides.batch * bytes,
          .head_bytes = rows.strides.head * bytes,
          .row_bytes = static_cast<std::uint32_t>(rows.strides.token * bytes),
          .chunks = chunks(width),
          .part_chunks = chunks(in_parts ? kPartKeys : 0),
          .has_key_heads = has_key_heads};
}

ArrayLayout layout_of(const Squares& squares, bool in_parts) {
  constexpr int kBytes = sizeof(Square);
  return {.data = reinterpret_cast<char*>(squares.data),
          .outer_bytes = squares.count(1) * kBytes,
          .head_bytes = std::int64_t{squares.rows} * squares.columns * kBytes,
          .row_bytes = static_cast<std::uint32_t>(squares.columns * kBytes),
          .record_rows = static_cast<std::uint16_t>(squares.rows),
          .chunks = static_cast<std::uint16_t>(squares.columns * kBytes / kRowAlignment),
          .part_chunks =
              static_cast<std::uint16_t>(in_parts ? kHalfWarps * kBytes / kRowAlignment : 0)};
}

void lay_out_rows(GradientParams& params, const Rows& d_values) {
  const DeltaBackwardProblem& problem = params.problem;
  const DeltaProblem& forward = problem.forward;
  const int keys = forward.key_dim;
  const int gates = forward.gate.per_channel ? keys : 0;
  auto& arrays = params.arrays;
  arrays[kQueryRows] = layout_of(forward.q, keys, true, true);
  arrays[kKeyRows] = layout_of(forward.k, keys, true, true);
  arrays[kGateRows] = layout_of(forward.g, gates, gates > 0);
  arrays[kQueryGradients] = layout_of(problem.d_q, keys, true, true);
  arrays[kKeyGradients] = layout_of(problem.d_k, keys, true, true);
  arrays[kGateGradients] = layout_of(problem.d_g, gates, gates > 0);
  arrays[kOutputGradients] = layout_of(problem.d_out, forward.value_dim, false);
  arrays[kValueGradients] = layout_of(d_values, forward.value_dim, false);
  arrays[kHalfValueGradients] = layout_of(problem.d_v, forward.value_dim, false);
}

// `d_values` is d_v in bf16.
void scan_in_reverse(GradientParams& params, const Rows& d_values, const Call& call,
                     const Kernels& kernels) {
  DeltaProblem mirrored = params.problem.forward;
  mirrored.v = params.problem.d_out;
  mirrored.out = d_values;
  mirrored.initial_state = params.problem.d_final_state;
  mirrored.final_state = params.problem.d_initial_state;
  Squares d_states = state_squares(mirrored, mirrored.value_dim);
  d_states.data = scratch<Square>(call.context, d_states.count(params.records));
  auto* const factors =
      scratch<TokenFactors>(call.context, params.state_of(params.records, 0) * kTokens);
  scan({.problem = mirrored, .reverse = true, .saved = {d_states}, .token_factors = factors}, call,
       kernels);

  constexpr std::int64_t kFactorBytes = kTokens * sizeof(TokenFactors);
  params.token_factors = factors;
  params.arrays[kStateGradients] = layout_of(d_states, true);
  params.arrays[kTokenFactors] = {.data = reinterpret_cast<char*>(factors),
                                  .outer_bytes = kFactorBytes * mirrored.value_heads,
                                  .head_bytes = kFactorBytes,
                                  .record_rows = 1,
                                  .chunks = kTokens};
}

void find_gradients(GradientParams& params, const Call& call, const BackwardKernels& kernels) {
  const DeltaBackwardProblem& problem = params.problem;
  const DeltaProblem& forward = problem.forward;
  const Context& context = call.context;
  const Saved saved = saved_squares(forward);
  params.arrays[kStates] = layout_of(saved.states, true);
  params.arrays[kUpdates] = layout_of(saved.updates, false);
  params.heads = Divisor(forward.heads);
  params.batch_records = Divisor(ceil_div(forward.tokens, kTokens));
  params.group = forward.value_heads / forward.heads;
  params.parts = ceil_div(forward.key_dim, kPartKeys);

  const int blocks = std::min(params.records * forward.heads, call.target.num_sms);
  if (params.parts > 1 || params.group > 1)
    params.sums = scratch<float>(context, std::int64_t{blocks} * params.parts * kPartSums);
  if (forward.gate.per_channel && !kernels.roomy)
    params.activated_gates = scratch<GateWords>(context, std::int64_t{blocks} * kBlockGateWords);
  params.token_sums = scratch<TokenSums>(context, params.state_of(params.records, 0));
  if (problem.d_a_log != nullptr || problem.d_dt_bias != nullptr) {
    params.parameter_terms =
        scratch<float>(context, std::int64_t{kHalves} * params.records * params.terms_per_row());
  }
  (forward.gate.per_channel ? kernels.per_channel : kernels.per_head)(params, blocks,
                                                                      context.stream);
  launch_token_gradients(params, context.stream);
  if (params.parameter_terms != nullptr) launch_parameter_sums(params, context.stream);
}

void launch_sm80(const DeltaBackwardProblem& problem, const Call& call) {
  launch(problem, call,
         {delta::chunked::sm80::kKernels, launch_gradients<true, false>,
          launch_gradients<false, false>, false});
}

}  // namespace

bool fits(const DeltaBackwardProblem& problem, const Target& /*target*/) {
  const DeltaProblem& forward = problem.forward;
  // The main kernel counts a token's stride in 32 bits.
  const auto is_near = [](const Rows* rows) { return std::abs(rows->strides.token) < 1 << 28; };
  const std::array arrays{&forward.q,   &forward.k,   &forward.g,   &problem.d_out,
                          &problem.d_q, &problem.d_k, &problem.d_v, &problem.d_g};
  return takes(forward) && std::ranges::all_of(arrays, is_near) &&
         record_count(forward) * forward.value_heads <= std::numeric_limits<int>::max() / 2;
}

void launch(const DeltaBackwardProblem& problem, const Call& call, const BackwardKernels& kernels) {
  const Context& context = call.context;
  GradientParams params{.problem = problem};
  DeltaProblem& forward = params.problem.forward;
  forward = with_aligned_inputs(forward, context);
  params.records = static_cast<int>(record_count(forward));

  const RowsShape keys = shape_of(forward, forward.heads, forward.key_dim);
  const RowsShape values = value_rows(forward);
  const ResultRows d_q(problem.d_q, keys, context);
  const ResultRows d_k(problem.d_k, keys, context);
  const ResultRows d_v(problem.d_v, values, context);
  const ResultRows d_g(forward.gate.per_channel ? problem.d_g : Rows{},
                       shape_of(forward, forward.value_heads, forward.key_dim), context);
  params.problem.d_out = mappable(problem.d_out, values, context);
  params.problem.d_q = d_q.rows();
  params.problem.d_k = d_k.rows();
  params.problem.d_v = d_v.rows();
  if (forward.gate.per_channel) params.problem.d_g = d_g.rows();
  const Rows d_values = problem.d_v.dtype == DType::bfloat16
                            ? d_v.rows()
                            : scratch_rows(context, DType::bfloat16, values);
  lay_out_rows(params, d_values);

  if (forward.saved == nullptr) forward.saved = save_again(forward, d_values, call, kernels.scans);
  scan_in_reverse(params, d_values, call, kernels.scans);
  find_gradients(params, call, kernels);
  for (const ResultRows* result : {&d_q, &d_k, &d_v, &d_g}) result->deliver(context);
}

const Route<DeltaBackwardProblem> kSm80{"delta/backward/chunked/sm80",
                                        Needs::varlen | Needs::activations | Needs::channel_decay,
                                        fits, launch_sm80};

}  // namespace foveal::gpu::delta::backward::chunked
