// Calls on a paged cache, after validation. Their functions clamp or refuse every number that the
// user supplies, so no kernel indexes with one directly.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/score_options.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

// Lists name blocks of this many keys, and their caches have pages of this size.
inline constexpr int kListBlockKeys = 128;

// In both members, `batch` steps through pages and `token` through a page's slots.
struct Cache {
  Rows rows{};
  Scales scale{};  // only for FP8
};

struct Request {
  TokenRange rows{};       // of q and the outputs
  int keys = 0;            // later slots may hold NaN
  int first_position = 0;  // of its first row among its keys; may be negative

  // If it is causal, the request's row `index` sees no key from this one on.
  [[nodiscard]] constexpr int key_end(int index) const {
    return std::clamp(first_position + index + 1, 0, keys);
  }

  // What some of its `count` rows from `index` see.
  [[nodiscard]] constexpr Span visible_keys(const ScoreOptions& options, int index,
                                            int count = 1) const {
    return window_at(options, first_position + index, count).clamped(0, keys);
  }

  [[nodiscard]] constexpr Sequence sequence() const {
    return {
        .rows = rows, .live_queries = rows.count, .keys = {0, keys}, .q_offset = first_position};
  }
};

struct PagedBatch {
  int requests = 0;
  int tokens = 0;          // rows of q; those that belong to no request are padding
  int request_tokens = 1;  // rows of each request, if there are no offsets
  IndexVector cu_seqlens_q{};
  IndexVector seq_lens{};     // absent only with `prefix_lens`: then its rows are its last keys
  IndexVector prefix_lens{};  // first positions; if absent, a request's rows are its last keys

  IndexVector table{};  // its stride is along a request's pages
  std::int64_t table_stride = 0;
  int table_columns = 0;  // most_keys() is at most kMaxTokens
  int pages = 0;
  Divisor page_slots{};  // a power of two, or a multiple of 16

  [[nodiscard]] constexpr int page_size() const { return page_slots.value(); }
  [[nodiscard]] constexpr int most_keys() const { return table_columns * page_size(); }

  // Where a request's key lies: in which column of its table, and in which slot of that page.
  [[nodiscard]] constexpr int column_of(int key) const { return key / page_slots; }
  [[nodiscard]] constexpr int slot_of(int key) const { return key % page_slots; }

  // `prefix_lens` may put a request's rows past its last key.
  [[nodiscard]] constexpr std::int64_t most_positions() const {
    return std::int64_t{most_keys()} + (prefix_lens.present() ? tokens : 0);
  }

  [[nodiscard]] constexpr Request request(int index) const {
    const TokenRange rows = cu_seqlens_q.present()
                                ? token_range(cu_seqlens_q, index, tokens)
                                : TokenRange{index * request_tokens, request_tokens};
    if (!seq_lens.present()) {
      const int first_position = prefix_lens.clamped(index, 0, most_keys());
      return {rows, std::min(first_position + rows.count, most_keys()), first_position};
    }
    const int keys = seq_lens.clamped(index, 0, most_keys());
    return {rows, keys,
            prefix_lens.present() ? prefix_lens.clamped(index, 0, most_keys()) : keys - rows.count};
  }

  // For the dense kernels: without offsets, each request is a batch entry of q and the outputs.
  [[nodiscard]] constexpr Sequence sequence(int index) const {
    Sequence result = request(index).sequence();
    result.kv_batch = index;
    if (!cu_seqlens_q.present()) {
      result.q_batch = index;
      result.rows.first = 0;
    }
    return result;
  }

  [[nodiscard]] constexpr std::int64_t table_entry(int request_idx, int column) const {
    return table.element(request_idx * table_stride + column * table.stride);
  }

  // -1 if the table names no page of the cache; those keys are then hidden. The column holds some
  // of the request's keys.
  [[nodiscard]] constexpr int page(int request_idx, int column) const {
    const std::int64_t value = table_entry(request_idx, column);
    return value >= 0 && value < pages ? static_cast<int>(value) : -1;
  }
};

// A list of a request's own blocks for each token and KV head. A repeated block counts once.
struct BlockLists {
  IndexVector entries{};  // its stride is along a list
  Strides strides{};      // `batch` is 0
  int length = 0;
  bool stops_at_live_count = false;  // a token that can see n blocks has at most n entries

  [[nodiscard]] constexpr bool present() const { return entries.present(); }

  // How many of a token's entries mean anything.
  [[nodiscard]] constexpr int live_entries(int key_end) const {
    const int visible = (key_end + kListBlockKeys - 1) / kListBlockKeys;
    return stops_at_live_count || visible == 0 ? std::min(length, visible) : length;
  }

  [[nodiscard]] constexpr std::int64_t value(int token, int kv_head, int entry) const {
    return entries.element(strides.offset(0, token, kv_head) + entry * entries.stride);
  }

  // -1 if the entry names no block that starts before the token's `key_end`.
  [[nodiscard]] constexpr int block(int token, int kv_head, int entry, int key_end) const {
    const int visible = (key_end + kListBlockKeys - 1) / kListBlockKeys;
    if (stops_at_live_count && entry >= visible) return -1;
    const std::int64_t named = value(token, kv_head, entry);
    return named >= 0 && named < visible ? static_cast<int>(named) : -1;
  }
};

// `paged_attention`. With lists, it is causal.
struct PagedProblem {
  Device device{};
  PagedBatch batch{};
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;

  Rows q{};   // packed; 16-bit, or fp32 on the CPU
  Cache k{};  // both of q's type, or of one FP8 type
  Cache v{};
  BlockLists lists{};
  SoftmaxOutputs outputs{};  // out, of q's type, and the LSE

  ScoreOptions options{.window_right = 0};
  bool writes_padding = true;  // rows of no request get 0 and -inf, instead of being left alone
  bool batch_invariant = false;
};

constexpr bool has_window(const PagedProblem& problem) {
  return problem.options.window_left < problem.batch.most_positions();
}

// `select_blocks`. A block's score is the largest product of the token's query with a key in it
// that the token can see. At least one of `blocks` and `scores` is present.
struct SelectProblem {
  Device device{};
  PagedBatch batch{};
  int heads = 0;
  int head_dim = 0;

  Rows q{};     // packed. If absent, `scores` is the input, and the batch has no table
  Rows keys{};  // a cache with one head, of q's type or FP8

  int topk = 0;
  int init_blocks = 0;
  int local_blocks = 1;

  // For each token and head, `topk` entries: by falling score, the lower block first on a tie, and
  // then -1. Forced blocks score 1e30 (first) and 1e29 (local), and NaN counts as -1e30.
  // Padding rows get -1 throughout.
  std::int32_t* blocks = nullptr;
  Strides blocks_strides{};
  std::int64_t entry_stride = 0;

  // For each token and head, a number for each block that it can see; the rest are not touched.
  float* scores = nullptr;
  Strides scores_strides{};
  std::int64_t score_stride = 0;
  int score_columns = 0;  // at least the batch's table_columns
  bool stores_forced_scores = false;

  Scales key_scale{};  // only for FP8, and absent for 1
};

// `append_kv`. An FP8 cache gets x / scale, as `quantize` rounds it.
struct AppendProblem {
  struct Side {
    Rows source{};  // packed
    Rows cache{};
    int width = 0;             // 0 for the values of a call that has none
    RowScalars scale{};        // absent for 1, and for a cache that is not FP8
    bool finds_scale = false;  // there is one for each slot and head, and this call writes it
  };

  struct Place {
    std::int64_t page;
    int row;
  };

  Device device{};
  int tokens = 0;
  int heads = 0;
  int pages = 0;
  Divisor page_slots{};
  IndexVector slots{};  // page * page_size + row; a token whose slot is out of range is skipped
  Side k{};
  Side v{};

  [[nodiscard]] constexpr std::int64_t capacity() const {
    return std::int64_t{pages} * page_slots.value();
  }

  // Of a slot that is not negative.
  [[nodiscard]] constexpr Place place_of(std::int64_t slot) const {
    const std::int64_t page = slot <= std::numeric_limits<int>::max()
                                  ? static_cast<int>(slot) / page_slots
                                  : slot / page_slots.value();
    return {page, static_cast<int>(slot - page * page_slots.value())};
  }
};

}  // namespace foveal
