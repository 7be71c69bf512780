// Each problem is taken apart member by member, so a new member does not compile until it has been
// considered here.
#include "kernels/common/needs.h"

#include <cstdint>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/fine_stage.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/score_options.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"

namespace foveal::gpu {
namespace {

using enum Needs;

constexpr Needs when(bool wanted, Needs needs) { return wanted ? needs : none; }

Needs needs_of(DType dtype) {
  return when(is_fp8(dtype), fp8) | when(dtype == DType::float32, fp32);
}

// A window that reaches past every key is none.
Needs needs_of(const ScoreOptions& options, std::int64_t positions = kUnbounded) {
  const auto& [scale, cap, left, right, sink_logits, slopes] = options;
  return when(cap > 0, softcap) | when(left < positions, window) |
         when(right < kUnbounded, causal) | when(sink_logits.data != nullptr, sinks) |
         when(slopes.present(), alibi);
}

Needs needs_of(const SoftmaxOutputs& outputs) {
  return when(outputs.lse.data != nullptr, lse) | when(!outputs.normalized(), state);
}

Needs needs_of(const PagedBatch& batch) {
  const auto& [requests, tokens, request_tokens, offsets, seq_lens, prefixes, table, table_stride,
               table_columns, pages, page_slots] = batch;
  return when(offsets.present(), varlen) | when(prefixes.present(), prefix_lens);
}

}  // namespace

const char* name_of(Needs needs) {
  // clang-format off
  switch (first_of(needs)) {
    case none: break;
    case causal: return "causal";
    case window: return "window";
    case q_offset: return "q_offset";
    case softcap: return "softcap";
    case sinks: return "sinks";
    case varlen: return "cu_seqlens";
    case lengths: return "lengths";
    case mask: return "boolean mask";
    case bias: return "additive mask";
    case blocks: return "BlockMask";
    case inner: return "inner masks";
    case fp8: return "FP8";
    case fp32: return "float32";
    case lse: return "LSE";
    case state: return "row statistics";
    case deterministic: return "deterministic";
    case coarse_term: return "coarse term";
    case lists: return "blocks";
    case prefix_lens: return "prefix_lens";
    case keep_padding: return "keep_padding";
    case scores: return "scores";
    case activations: return "norms and activations";
    case channel_decay: return "decay per channel";
    case channel_beta: return "beta per channel";
    case state_slots: return "state_slots";
    case chunk_states: return "chunk_states";
    case step_states: return "step_states";
    case alibi: return "alibi_slopes";
    case dropout: return "dropout";
    case batch_invariant: return "batch_invariant";
    case later_keys: return "causal=False";
    case value_dim: return "Dv other than D";
  }
  // clang-format on
  return "nothing";
}

Needs needs_of(const AttentionProblem& problem) {
  const auto& [device, batch, q_tokens, kv_tokens, heads, kv_heads, head_dim, value_width, q, k, v,
               outputs, q_scale, k_scale, v_scale, options, invariant, has_q_offset, first_position,
               elements, pattern, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, drops] = problem;
  return needs_of(q.dtype) | needs_of(outputs) | needs_of(options) | when(has_q_offset, q_offset) |
         when(elements.data != nullptr, elements.dtype == DType::boolean ? mask : bias) |
         when(pattern.present(), blocks) | when(pattern.inner != nullptr, inner) |
         when(cu_seqlens_q.present() || cu_seqlens_k.present(), varlen) |
         when(q_lens.present() || kv_lens.present(), lengths) | when(drops.present(), dropout) |
         when(invariant, batch_invariant);
}

Needs needs_of(const FineStage& stage) { return needs_of(stage.problem) | coarse_term; }

Needs needs_of(const VideoProblem& problem) {
  const auto& [attention, queries, keys, selects, topk, selected, selected_strides, gate, fine] =
      problem;
  return needs_of(attention);
}

Needs needs_of(const BackwardProblem& problem) {
  const auto& [attention, d_out, d_lse, gradients, d_sinks, repeats, sink_shares, lifts, d_mask] =
      problem;
  return needs_of(attention) | when(repeats, deterministic);
}

Needs needs_of(const VideoBackwardProblem& problem) {
  const auto& [video, d_out, gradients, d_gate, repeats] = problem;
  return needs_of(video) | when(repeats, deterministic);
}

Needs needs_of(const PagedProblem& problem) {
  const auto& [device, batch, heads, kv_heads, head_dim, value_width, q, k, v, block_lists, outputs,
               options, writes_padding, invariant] = problem;
  return needs_of(batch) | needs_of(k.rows.dtype) | needs_of(outputs) |
         needs_of(options, batch.most_positions()) | when(block_lists.present(), lists) |
         when(!writes_padding, keep_padding) | when(invariant, batch_invariant) |
         when(options.window_right > 0, later_keys) | when(value_width != head_dim, value_dim);
}

Needs needs_of(const SelectProblem& problem) {
  const auto& [device, batch, heads, head_dim, q, keys, topk, init_blocks, local_blocks, chosen,
               chosen_strides, entry_stride, score_data, score_strides, score_stride, score_columns,
               stores_forced_scores, key_scale] = problem;
  return needs_of(batch) | when(q.data != nullptr, needs_of(q.dtype) | needs_of(keys.dtype)) |
         when(score_data != nullptr, scores);
}

Needs needs_of(const DeltaProblem& problem) {
  const auto& [device, sequences, tokens, heads, value_heads, key_dim, value_width, q, k, v, g,
               beta, out, cu_seqlens, scale, beta_factor, normalize_qk, sigmoid_beta,
               beta_per_channel, gate, initial_state, final_state, slots, chunk_pool, step_pool,
               step_slots, sequence_stride, step_stride, steps, accepted_tokens, wants_chunks,
               wants_steps, saved] = problem;
  return needs_of(q.dtype) | when(cu_seqlens.present(), varlen) |
         when(normalize_qk || sigmoid_beta || gate.kind != DecayKind::given, activations) |
         when(gate.per_channel, channel_decay) | when(beta_per_channel, channel_beta) |
         when(slots.present() || accepted_tokens.present(), state_slots) |
         when(chunk_pool.present(), chunk_states) | when(step_pool.present(), step_states);
}

Needs needs_of(const DeltaBackwardProblem& problem) {
  const auto& [forward, d_out, d_final_state, d_q, d_k, d_v, d_g, d_beta, d_initial_state, d_a_log,
               d_dt_bias] = problem;
  return needs_of(forward);
}

}  // namespace foveal::gpu
