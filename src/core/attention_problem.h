// A call of `attention` or `attention_state`, after validation.
#pragma once

#include <cstdint>

#include "core/block_pattern.h"
#include "core/dropout.h"
#include "core/score_options.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

// Token counts stay below this, so that a position plus a tile never overflows an int.
inline constexpr int kMaxTokens = 1 << 30;

// [batch, query, head, key]: boolean (true is visible), or fp32, fp16 or bf16 added to the scores.
// An axis that broadcasts has stride 0. Null data means absent. Never used with packed tensors.
struct ElementMask {
  const void* data = nullptr;
  DType dtype = DType::boolean;
  Strides strides{};
  std::int64_t key_stride = 0;

  [[nodiscard]] constexpr bool is_additive() const {
    return data != nullptr && dtype != DType::boolean;
  }
};

struct Sequence {
  int q_batch = 0;  // the batch entry of q, the mask and the outputs
  int kv_batch = 0;
  TokenRange rows{};     // the output rows that it owns
  int live_queries = 0;  // rows past these see no key
  TokenRange keys{};
  std::int64_t q_offset = 0;  // the first query's position among the keys
};

struct AttentionProblem {
  Device device{};
  int batch = 0;     // the number of sequences
  int q_tokens = 0;  // the extent of the token axis: per batch entry, or in all when packed
  int kv_tokens = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;

  Rows q{};
  Rows k{};
  Rows v{};
  SoftmaxOutputs outputs{};

  // Only with FP8 inputs. `batch` steps through sequences, also when packed, and `token` is 0.
  Scales q_scale{};
  Scales k_scale{};
  Scales v_scale{};

  ScoreOptions options{};
  bool batch_invariant = false;  // never with `blocks` or dropout
  bool has_q_offset = false;
  std::int64_t q_offset = 0;
  ElementMask mask{};
  BlockPattern blocks{};  // never with `mask`, nor with packed tensors

  IndexVector cu_seqlens_q{};
  IndexVector cu_seqlens_k{};
  IndexVector q_lens{};
  IndexVector kv_lens{};

  Dropout dropout{};  // never with FP8

  [[nodiscard]] constexpr RowsShape q_shape() const {
    return {cu_seqlens_q.present() ? 1 : batch, q_tokens, heads, head_dim};
  }

  [[nodiscard]] constexpr RowsShape out_shape() const {
    return {q_shape().batch, q_tokens, heads, value_dim};
  }

  [[nodiscard]] constexpr RowsShape k_shape() const {
    return {cu_seqlens_k.present() ? 1 : batch, kv_tokens, kv_heads, head_dim};
  }

  [[nodiscard]] constexpr RowsShape v_shape() const {
    return {k_shape().batch, kv_tokens, kv_heads, value_dim};
  }

  // Whether any offsets or lengths are given, which only the device can read.
  [[nodiscard]] constexpr bool is_ragged() const {
    return cu_seqlens_q.present() || cu_seqlens_k.present() || q_lens.present() ||
           kv_lens.present();
  }

  // Packed rows before the first offset and after the last belong to no sequence. They count as two
  // more sequences, without keys, so that every output row is written.
  [[nodiscard]] constexpr int sequence_count() const {
    return cu_seqlens_q.present() ? batch + 2 : batch;
  }

  // Offsets and lengths are clamped, so the ranges lie inside the tensors whatever they hold.
  [[nodiscard]] constexpr TokenRange rows_of(int index) const {
    if (index < batch) return token_range(cu_seqlens_q, index, q_tokens);
    if (index == batch) return {0, cu_seqlens_q.clamped(0, 0, q_tokens)};
    const int end = cu_seqlens_q.clamped(batch, 0, q_tokens);
    return {end, q_tokens - end};
  }

  // What `sequence` gives if the batch is not ragged.
  [[nodiscard]] constexpr Sequence whole_sequence(int index) const {
    return {index,    index,          {0, q_tokens},
            q_tokens, {0, kv_tokens}, has_q_offset ? q_offset : kv_tokens - q_tokens};
  }

  [[nodiscard]] constexpr Sequence sequence(int index) const {
    Sequence result{.rows = rows_of(index)};
    if (index >= batch) return result;
    result.q_batch = cu_seqlens_q.present() ? 0 : index;
    result.kv_batch = cu_seqlens_k.present() ? 0 : index;
    result.live_queries =
        q_lens.present() ? q_lens.clamped(index, 0, result.rows.count) : result.rows.count;
    result.keys = token_range(cu_seqlens_k, index, kv_tokens);
    if (kv_lens.present()) result.keys.count = kv_lens.clamped(index, 0, result.keys.count);
    result.q_offset = has_q_offset ? q_offset : result.keys.count - result.live_queries;
    return result;
  }
};

}  // namespace foveal
