// Each operation's table. operation.h says how to read one.
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "binding/latent_fields.h"
#include "binding/operation.h"
#include "foveal/attention.h"
#include "foveal/backward.h"
#include "foveal/delta_backward.h"
#include "foveal/delta_rule.h"
#include "foveal/error.h"
#include "foveal/extend_cache.h"
#include "foveal/paged.h"
#include "foveal/quantize.h"
#include "foveal/select_tokens.h"
#include "foveal/short_conv.h"
#include "foveal/video.h"

namespace foveal::binding {

// Integers that are given together or not at all.
template <std::size_t Count>
static void sides(Table& table, const std::array<std::string_view, Count>& names,
                  std::optional<std::array<std::int64_t, Count>>& target) {
  for (std::size_t axis = 0; axis < Count; ++axis) {
    std::optional<std::int64_t> side;
    table.field(names[axis], side);
    if (side) (target ? *target : target.emplace())[axis] = *side;
  }
}

static std::optional<RowStatistics> row_statistics(Table& table) {
  std::optional<Tensor> row_max, row_sum;
  FOVEAL_FIELDS(row_max, row_sum);
  if (row_max && row_sum) return RowStatistics{*row_max, *row_sum};
  if (row_max || row_sum) throw Error(ErrorKind::value, "row_max and row_sum go together");
  return std::nullopt;
}

// The forward and the backward pass share these two.
static void attention_inputs(Table& table, AttentionArgs& args, BlockMask& mask) {
  FOVEAL_FIELDS(args.q, args.k, args.v, args.cu_seqlens_q, args.cu_seqlens_k, args.kv_lens,
                args.q_lens, args.mask, args.sinks, args.alibi_slopes, args.seed_array);
  FOVEAL_FIELDS(mask.keep, mask.indices, mask.counts, mask.indptr, mask.inner, mask.kv_block_sizes,
                mask.inner_indices);
}

static void attention_options(Table& table, AttentionArgs& args, BlockMask& mask) {
  FOVEAL_FIELDS(args.causal);
  table.window(args.window);
  FOVEAL_FIELDS(args.q_offset, args.scale, args.softcap, args.dropout);
  std::optional<std::int64_t> seed;
  FOVEAL_FIELDS(seed);
  args.seed = seed.value_or(0);
  std::optional<std::array<std::int64_t, 2>> block;
  sides(table, {"block_rows", "block_keys"}, block);
  sides(table, {"mask_rows", "mask_keys"}, mask.shape);
  FOVEAL_FIELDS(mask.kv_blocks);
  if (!block) return;
  mask.block_rows = block->front();
  mask.block_keys = block->back();
  args.block_mask = mask;
}

FOVEAL_OPERATION(attention) {
  AttentionArgs args;
  BlockMask mask;
  attention_inputs(table, args, mask);
  FOVEAL_FIELDS(args.q_scale, args.k_scale, args.v_scale, args.out, args.lse);
  const auto statistics = row_statistics(table);
  attention_options(table, args, mask);
  FOVEAL_FIELDS(args.batch_invariant);
  if (statistics) return table.run(foveal::attention_state, args, *statistics);
  table.run(foveal::attention, args);
}

FOVEAL_OPERATION(attention_backward) {
  AttentionArgs args;
  BlockMask mask;
  AttentionGradients gradients;
  attention_inputs(table, args, mask);
  FOVEAL_FIELDS(args.out, args.lse, gradients.d_out, gradients.d_lse);
  gradients.statistics = row_statistics(table);
  FOVEAL_FIELDS(gradients.d_q, gradients.d_k, gradients.d_v, gradients.d_sinks, gradients.d_mask);
  attention_options(table, args, mask);
  FOVEAL_FIELDS(gradients.deterministic);
  table.run(foveal::attention_backward, args, gradients);
}

// Its length depends on the call.
FOVEAL_OPERATION(merge) {
  std::vector<State> states;
  std::int64_t count = 0;
  for (FOVEAL_FIELDS(count); count > 0; --count) {
    State& state = states.emplace_back();
    FOVEAL_FIELDS(state.acc, state.row_max, state.row_sum);
  }
  MergeArgs args{.states = states};
  FOVEAL_FIELDS(args.sinks, args.out, args.lse);
  args.statistics = row_statistics(table);
  table.run(foveal::merge, args);
}

static void video_arrays(Table& table, VideoSparseAttentionArgs& args) {
  FOVEAL_FIELDS(args.q, args.k, args.v, args.q_block_sizes, args.kv_block_sizes, args.blocks,
                args.gate, args.out, args.fine, args.lse);
}

static void video_tiling(Table& table, VideoSparseAttentionArgs& args) {
  auto& [tile_time, tile_height, tile_width] = args.tile;
  FOVEAL_FIELDS(tile_time, tile_height, tile_width);
  sides(table, {"grid_time", "grid_height", "grid_width"}, args.grid);
}

FOVEAL_OPERATION(video_sparse_attention) {
  VideoSparseAttentionArgs args;
  video_arrays(table, args);
  FOVEAL_FIELDS(args.selected, args.topk);
  video_tiling(table, args);
  table.run(foveal::video_sparse_attention, args);
}

FOVEAL_OPERATION(video_sparse_attention_backward) {
  VideoSparseAttentionArgs args;
  VideoGradients gradients;
  video_arrays(table, args);
  FOVEAL_FIELDS(gradients.d_out, gradients.d_q, gradients.d_k, gradients.d_v, gradients.d_gate);
  video_tiling(table, args);
  FOVEAL_FIELDS(gradients.deterministic);
  table.run(foveal::video_sparse_attention_backward, args, gradients);
}

FOVEAL_OPERATION(quantize) {
  QuantizeArgs args;
  FOVEAL_FIELDS(args.x, args.scale, args.out, args.find_scale);
  table.run(foveal::quantize, args);
}

static void delta_inputs(Table& table, DeltaRuleArgs& args) {
  auto& state = args.initial_state;
  FOVEAL_FIELDS(args.q, args.k, args.v, args.g, args.beta, args.decay.A_log, args.decay.dt_bias,
                args.cu_seqlens, state);
}

static void delta_options(Table& table, DeltaRuleArgs& args) {
  std::optional<std::int64_t> decay;
  FOVEAL_FIELDS(decay, args.decay.lower_bound, args.scale, args.normalize_qk, args.sigmoid_beta,
                args.allow_neg_eigval);
  if (decay) args.decay.kind = static_cast<DecayKind>(*decay);
}

FOVEAL_OPERATION(delta_rule) {
  DeltaRuleArgs args;
  delta_inputs(table, args);
  FOVEAL_FIELDS(args.state_slots, args.step_slots, args.accepted_tokens);
  FOVEAL_FIELDS(args.out, args.final_state, args.chunk_states, args.step_states, args.saved);
  delta_options(table, args);
  table.run(foveal::delta_rule, args);
}

FOVEAL_OPERATION(delta_rule_backward) {
  DeltaRuleArgs args;
  DeltaRuleGradients gradients;
  auto& d_state = gradients.d_initial_state;
  delta_inputs(table, args);
  FOVEAL_FIELDS(args.saved, gradients.d_out, gradients.d_final_state);
  FOVEAL_FIELDS(gradients.d_q, gradients.d_k, gradients.d_v, gradients.d_g, gradients.d_beta,
                d_state, gradients.d_A_log, gradients.d_dt_bias);
  delta_options(table, args);
  table.run(foveal::delta_rule_backward, args, gradients);
}

static void conv_inputs(Table& table, ShortConvArgs& args) {
  auto& state = args.initial_state;
  FOVEAL_FIELDS(args.x, args.weight, args.bias, args.cu_seqlens, state);
}

static void conv_options(Table& table, ShortConvArgs& args) {
  bool silu = false;
  FOVEAL_FIELDS(silu);
  args.activation = silu ? Activation::silu : Activation::none;
}

FOVEAL_OPERATION(short_conv) {
  ShortConvArgs args;
  conv_inputs(table, args);
  FOVEAL_FIELDS(args.state_slots, args.out, args.final_state);
  conv_options(table, args);
  table.run(foveal::short_conv, args);
}

FOVEAL_OPERATION(short_conv_backward) {
  ShortConvArgs args;
  ShortConvGradients gradients;
  auto& d_state = gradients.d_initial_state;
  conv_inputs(table, args);
  FOVEAL_FIELDS(gradients.d_out, gradients.d_final_state, gradients.d_x, gradients.d_weight,
                gradients.d_bias, d_state);
  conv_options(table, args);
  table.run(foveal::short_conv_backward, args, gradients);
}

FOVEAL_OPERATION(paged_attention) {
  PagedAttentionArgs args;
  FOVEAL_FIELDS(args.q, args.k_cache, args.v_cache, args.block_table, args.seq_lens,
                args.rows.cu_seqlens_q, args.rows.prefix_lens, args.blocks, args.sinks,
                args.k_scale, args.v_scale, args.alibi_slopes);
  FOVEAL_FIELDS(args.out, args.lse, args.rows.request_tokens);
  table.window(args.window);
  FOVEAL_FIELDS(args.scale, args.softcap, args.stop_at_live_count, args.keep_padding, args.causal,
                args.batch_invariant);
  table.run(foveal::paged_attention, args);
}

static void selection_options(Table& table, QueryRows& rows, Selection& selection) {
  FOVEAL_FIELDS(rows.request_tokens, selection.topk, selection.init_blocks, selection.local_blocks);
}

FOVEAL_OPERATION(select_blocks) {
  SelectBlocksArgs args;
  FOVEAL_FIELDS(args.index_q, args.index_cache, args.block_table, args.seq_lens,
                args.rows.cu_seqlens_q, args.rows.prefix_lens, args.index_scale, args.out,
                args.scores);
  selection_options(table, args.rows, args.selection);
  FOVEAL_FIELDS(args.force_scores);
  table.run(foveal::select_blocks, args);
}

FOVEAL_OPERATION(rank_blocks) {
  RankBlocksArgs args;
  FOVEAL_FIELDS(args.scores, args.rows.cu_seqlens_q, args.rows.prefix_lens, args.out);
  selection_options(table, args.rows, args.selection);
  table.run(foveal::rank_blocks, args);
}

FOVEAL_OPERATION(select_tokens) {
  SelectTokensArgs args;
  FOVEAL_FIELDS(args.index_q, args.weights);
  latent_arrays(table, args.keys);
  FOVEAL_FIELDS(args.rows.cu_seqlens_q, args.out, args.rows.request_tokens, args.topk);
  latent_options(table, args.keys);
  table.run(foveal::select_tokens, args);
}

FOVEAL_OPERATION(score_tokens) {
  ScoreTokensArgs args;
  FOVEAL_FIELDS(args.index_q, args.weights);
  table.field("cache", CacheField{&args.cache});
  FOVEAL_FIELDS(args.scale, args.block_table, args.starts, args.ends, args.scores, args.from_start);
  table.run(foveal::score_tokens, args);
}

FOVEAL_OPERATION(append_kv) {
  AppendKvArgs args;
  std::optional<Tensor> new_k_scale, new_v_scale;  // buffers for scales that are to be found
  FOVEAL_FIELDS(args.k, args.v, args.slots, args.k_scale, args.v_scale);
  FOVEAL_FIELDS(args.k_cache, args.v_cache, new_k_scale, new_v_scale);
  args.find_k_scale = new_k_scale.has_value();
  args.find_v_scale = new_v_scale.has_value();
  if (new_k_scale) args.k_scale = new_k_scale;
  if (new_v_scale) args.v_scale = new_v_scale;
  table.run(foveal::append_kv, args);
}

FOVEAL_OPERATION(extend_cache) {
  ExtendCacheArgs args;
  FOVEAL_FIELDS(args.q, args.k, args.v, args.cache_seqlens, args.cache_batch_idx,
                args.cache_leftpad, args.block_table, args.rotary_cos, args.rotary_sin);
  FOVEAL_FIELDS(args.k_cache, args.v_cache, args.new_seqlens, args.rotated_q);
  FOVEAL_FIELDS(args.cache_length, args.window_left, args.rotary_interleaved, args.queries_advance);
  table.run(foveal::extend_cache, args);
}

}  // namespace foveal::binding
