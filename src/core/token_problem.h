// `select_tokens` and `score_tokens`, after validation.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/geometry.h"
#include "core/latent_keys.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

inline constexpr int kIndexChannels = 128;
inline constexpr int kMostIndexHeads = 128;

// The keys that the caller gives each token.
struct KeySpans {
  IndexVector starts{};  // absent for 0
  IndexVector ends{};
  int keys = 0;     // that a request can have
  int columns = 0;  // of the scores
  bool from_start = false;

  [[nodiscard]] constexpr bool present() const { return ends.present(); }

  [[nodiscard]] constexpr int most_end(int start) const {
    return std::min(keys, columns + (from_start ? start : 0));
  }

  [[nodiscard]] constexpr Span of(int token) const {
    const int start = starts.present() ? starts.clamped(token, 0, keys) : 0;
    return {start, std::max(ends.clamped(token, 0, most_end(start)), start)};
  }
};

// It has either lists, or scores and spans.
struct TokenProblem {
  Device device{};
  int heads = 0;
  Rows q{};  // packed
  RowScalars weights{};

  Cache cache{};      // of q's type, unless one of the two is e4m3
  LatentKeys keys{};  // for its batch. Without a table, the cache has one page and one request

  // Ascending, and then -1. Padding rows get -1 throughout.
  std::int32_t* lists = nullptr;
  std::int64_t list_stride = 0;
  std::int64_t entry_stride = 0;
  int topk = 0;

  float* scores = nullptr;
  std::int64_t scores_stride = 0;
  KeySpans spans{};

  // `token` is its request's number `row`.
  [[nodiscard]] constexpr Span visible_keys(int request_idx, int token, int row) const {
    return spans.present() ? spans.of(token) : keys.visible_rows(keys.request(request_idx), row);
  }

  // -1 if the table names no page of the cache; its keys then read as zeros.
  [[nodiscard]] constexpr int page_of(int request_idx, int key) const {
    return keys.has_table() ? keys.batch.page(request_idx, keys.batch.column_of(key)) : 0;
  }

  // Where a token's score for key 0 is, or would be.
  [[nodiscard]] constexpr std::int64_t score_offset(int token, Span visible) const {
    return token * scores_stride - (spans.from_start ? visible.begin : 0);
  }
};

}  // namespace foveal
