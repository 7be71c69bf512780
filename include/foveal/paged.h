// Calls on a paged cache. Key j of request b lies in page block_table[b, j / page_size], in slot
// j % page_size. A page size is a power of two or a multiple of 16. Index tensors are int32 or
// int64.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/attention.h"
#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

// Which rows of the packed queries each request owns, and where they stand among its keys.
struct QueryRows {
  std::optional<Tensor> cu_seqlens_q{};  // [B + 1] offsets; rows outside them are padding
  std::int64_t request_tokens = 1;       // each request's rows, if there are no offsets
  std::optional<Tensor> prefix_lens{};   // [B] first positions; if absent, rows are the last keys
};

struct PagedAttentionArgs {
  Tensor q;            // [T, H, D]
  Tensor k_cache;      // [pages, page_size, Hkv, D]; q's type, e4m3 or e5m2
  Tensor v_cache;      // as k_cache, with Dv for D
  Tensor block_table;  // [B, columns]
  Tensor seq_lens;     // [B] numbers of keys, those of the new tokens included
  Tensor out;          // as q, with Dv for D

  std::optional<Tensor> lse{};  // [T, H]; fp32, natural log
  QueryRows rows{};

  // [T, Hkv, topk]: the columns of its request's table that each token sees. Pages hold 128 keys.
  std::optional<Tensor> blocks{};
  bool stop_at_live_count = false;  // a token that can see n blocks reads at most n entries

  Window window{};                // its right side hides nothing if the call is causal
  std::optional<float> scale{};   // D^-0.5 if absent
  float softcap = 0;              // 0 is off
  std::optional<Tensor> sinks{};  // [H] logits that join the softmax with a zero value

  // For FP8 caches: real = stored * scale. Each is fp32 and broadcasts to
  // [pages, page_size, Hkv, 1].
  std::optional<Tensor> k_scale{};
  std::optional<Tensor> v_scale{};

  bool keep_padding = false;  // leaves padding rows as they are, instead of writing 0 and -inf

  // fp32 [H] or [B, H]. The query at position p adds -slope * |p - j| to key j's logit.
  std::optional<Tensor> alibi_slopes{};

  bool causal = true;            // it must be with `blocks`
  bool batch_invariant = false;  // as in AttentionArgs
};

// A token's list holds its forced blocks and then the best others, the lower first on a tie. It
// ends with -1 if the token sees fewer blocks than it has entries.
struct Selection {
  std::int64_t topk = 0;
  std::int64_t init_blocks = 0;   // its first blocks are forced: they score 1e30
  std::int64_t local_blocks = 1;  // and so are its last: they score 1e29
};

struct SelectBlocksArgs {
  Tensor index_q;      // [T, H, D]
  Tensor index_cache;  // [pages, 128, D] or [pages, 128, 1, D]; index_q's type, e4m3 or e5m2
  Tensor block_table;  // [B, columns]
  Tensor seq_lens;     // [B]
  QueryRows rows{};
  Selection selection{};

  // The outputs; at least one is given.
  std::optional<Tensor> out{};     // int32 [T, H, topk]
  std::optional<Tensor> scores{};  // fp32 [T, H, blocks]; only visible blocks are written
  bool force_scores = false;       // whether `scores` gets the forced values

  // For an FP8 cache: real = stored * scale. It is fp32, and broadcasts to the cache's shape with 1
  // for D.
  std::optional<Tensor> index_scale{};
};

struct RankBlocksArgs {
  Tensor scores;     // fp32 [T, H, blocks]; only visible blocks are read
  Tensor out;        // int32 [T, H, topk]
  QueryRows rows{};  // with prefix_lens
  Selection selection{};
};

struct AppendKvArgs {
  Tensor k;                         // [T, Hkv, D]
  std::optional<Tensor> v{};        // as k, with Dv for D; absent for a cache of keys alone
  Tensor k_cache;                   // [pages, page_size, Hkv, D]; k's type, e4m3 or e5m2
  std::optional<Tensor> v_cache{};  // as k_cache, with Dv for D; given if v is
  Tensor slots;  // [T]: page * page_size + slot, each at most once; a negative one is skipped

  // As in PagedAttentionArgs. One that is to be found is an output, [pages, page_size, Hkv, 1]: a
  // new row's entry becomes its largest finite |x| over the cache's largest number, at least
  // 2^-126.
  std::optional<Tensor> k_scale{};
  std::optional<Tensor> v_scale{};
  bool find_k_scale = false;
  bool find_v_scale = false;
};

// Attention of each request's new tokens over its keys. A row that sees none gives 0 and -inf, or
// the sink's logit.
FOVEAL_API void paged_attention(const PagedAttentionArgs& args, const Context& context = {});

// Scores each block of 128 keys by the largest product of a token's query with a key in it that
// the token can see, and lists the best blocks.
FOVEAL_API void select_blocks(const SelectBlocksArgs& args, const Context& context = {});

// The second half of `select_blocks`, for scores that are already there.
FOVEAL_API void rank_blocks(const RankBlocksArgs& args, const Context& context = {});

// Writes keys and values to their slots. An FP8 cache gets x / scale, as `quantize` rounds it.
FOVEAL_API void append_kv(const AppendKvArgs& args, const Context& context = {});

}  // namespace foveal
