#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "foveal/block_mask.h"
#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

// The query at position p sees keys p - left to p + right, inclusive. -1 leaves a side open.
struct Window {
  std::int64_t left = -1;
  std::int64_t right = -1;
};

struct AttentionArgs {
  Tensor q;    // [B, Lq, H, D], or [Tq, H, D] with cu_seqlens_q
  Tensor k;    // [B, Lk, Hkv, D], or [Tk, Hkv, D] with cu_seqlens_k
  Tensor v;    // as k, with Dv for D
  Tensor out;  // as q, with Dv for D; fp32, fp16 or bf16

  std::optional<Tensor> lse{};  // fp32, natural log; shaped like out without its last axis

  bool causal = false;
  Window window{};
  std::optional<std::int64_t> q_offset{};  // the first query's position; Lk - Lq if absent
  std::optional<Tensor> mask{};            // broadcasts to [B, H, Lq, Lk]; boolean or additive
  std::optional<float> scale{};            // D^-0.5 if absent
  float softcap = 0;                       // 0 is off
  std::optional<Tensor> sinks{};           // [H] logits that join the softmax with a zero value

  std::optional<Tensor> cu_seqlens_q{};  // [B + 1] offsets
  std::optional<Tensor> cu_seqlens_k{};  // [B + 1] offsets
  std::optional<Tensor> q_lens{};        // [B]; later queries of a sequence see no key
  std::optional<Tensor> kv_lens{};       // [B]; later keys of a sequence do not exist

  std::optional<BlockMask> block_mask{};  // in place of `mask`

  // For FP8 q, k and v: real = stored * scale. Each is fp32 and broadcasts to [B, 1, heads, 1].
  std::optional<Tensor> q_scale{};
  std::optional<Tensor> k_scale{};
  std::optional<Tensor> v_scale{};

  // fp32 [H] or [B, H]. The query at position p adds -slope * |p - j| to key j's logit.
  std::optional<Tensor> alibi_slopes{};

  // The share of the softmax's weights that become 0; the others are divided by 1 - dropout. Which
  // they are depends only on the seed, the sequence, the head, the query and the key.
  float dropout = 0;
  std::int64_t seed = 0;
  // Added to `seed` when the kernels run, so that a graph's replays can differ. It is one int64, or
  // its low and high halves as two int32.
  std::optional<Tensor> seed_array{};

  // A row's results have the same bits whatever else is in the batch, and however its sequence's
  // queries are divided among calls. It takes no block mask or dropout, and promises nothing of
  // gradients.
  bool batch_invariant = false;
};

// What turns an un-normalised output into a result: out / row_sum, and row_max + ln(row_sum).
// Both are fp32 and shaped like the output without its last axis.
struct RowStatistics {
  Tensor row_max;
  Tensor row_sum;
};

// Attention over some of the keys. A leading axis more than the merged output has stacks several.
struct State {
  Tensor acc;
  Tensor row_max;
  std::optional<Tensor> row_sum{};  // if absent, acc is normalised and row_max is its LSE
};

struct MergeArgs {
  std::span<const State> states;
  std::optional<Tensor> out{};  // may be absent if only the LSE or the statistics are wanted
  std::optional<Tensor> lse{};
  std::optional<RowStatistics> statistics{};  // if given, out is left un-normalised
  std::optional<Tensor> sinks{};
};

// out = softmax(scale * q k^T) v over the visible keys. A row that sees none gives 0 and -inf.
FOVEAL_API void attention(const AttentionArgs& args, const Context& context = {});

// As `attention`, but out is left un-normalised, against each row's exact maximum. It takes no
// sinks: they enter once, in the last `merge`.
FOVEAL_API void attention_state(const AttentionArgs& args, const RowStatistics& statistics,
                                const Context& context = {});

// Joins states over disjoint sets of keys.
FOVEAL_API void merge(const MergeArgs& args, const Context& context = {});

}  // namespace foveal
