// `Latents`, after validation. Its functions clamp or refuse every number that the user supplies.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

// A packed format is named after its bytes for each row. foveal/latents.h describes them.
enum class LatentFormat : std::uint8_t { plain, e4m3, bytes_656, bytes_528, bytes_584, bytes_132 };

// A packed row has e4m3 codes in groups that share a scale, and then any bf16 channels.
struct PackedLayout {
  int bytes = 0;
  int codes = 0;
  int group = 0;
  int tail = 0;              // the bf16 channels
  int tail_offset = 0;       // in bytes, from the row's start
  int scale_bytes = 0;       // of a row, with any pad
  bool scales_last = false;  // a page's scales follow all its rows, and not each row's codes
  bool has_e8m0 = false;     // its scales are bytes e that mean 2^(e - 127), and not fp32

  [[nodiscard]] constexpr int channels() const { return codes + tail; }
  [[nodiscard]] constexpr int groups() const { return codes / group; }
};

constexpr bool is_packed(LatentFormat format) {
  return format != LatentFormat::plain && format != LatentFormat::e4m3;
}

// All zeros for a format that is not packed.
constexpr PackedLayout layout_of(LatentFormat format) {
  switch (format) {
    case LatentFormat::bytes_656:
      return {656, 512, 128, 64, 528, 16, false, false};
    case LatentFormat::bytes_528:
      return {528, 512, 128, 0, 528, 16, false, false};
    case LatentFormat::bytes_584:
      return {584, 448, 64, 64, 448, 8, true, true};
    case LatentFormat::bytes_132:
      return {132, 128, 128, 0, 128, 4, true, false};
    default:
      return {};
  }
}

// Its strides count bytes. On a GPU each row starts at a multiple of 16, or of 4 in `bytes_132`.
struct LatentCache {
  std::byte* data = nullptr;
  LatentFormat format = LatentFormat::plain;
  DType dtype = DType::bfloat16;  // e4m3 unless the format is plain
  int channels = 0;
  int pages = 0;
  Divisor page_slots{};
  std::int64_t page_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t scales_offset = 0;  // of a packed page's first scale
  std::int64_t scales_stride = 0;
  const float* scale = nullptr;  // only in the format e4m3; null stands for 1

  [[nodiscard]] constexpr std::int64_t capacity() const {
    return std::int64_t{pages} * page_slots.value();
  }

  [[nodiscard]] constexpr std::byte* row(std::int64_t page, int slot) const {
    return data + page * page_stride + slot * row_stride;
  }

  [[nodiscard]] constexpr std::byte* scales(std::int64_t page, int slot) const {
    return data + page * page_stride + scales_offset + slot * scales_stride;
  }
};

struct TokenLists {
  IndexVector entries{};  // its stride is along a list
  std::int64_t token_stride = 0;
  int length = 0;
  IndexVector counts{};

  [[nodiscard]] constexpr bool present() const { return entries.present(); }

  [[nodiscard]] constexpr int count(int token) const {
    return counts.present() ? counts.clamped(token, 0, length) : length;
  }

  [[nodiscard]] constexpr std::int64_t value(int token, int entry) const {
    return entries.element(token * token_stride + entry * entries.stride);
  }
};

struct LatentKeys {
  LatentCache cache{};

  // Its `request` knows no ratio, so take requests from this struct. Without a table it has only
  // the rows of the queries.
  PagedBatch batch{};
  TokenLists lists{};
  Divisor ratio{};
  int most_tokens = 0;           // that the table has rows for; at most kMaxTokens
  int window_left = kMaxTokens;  // in rows
  int window_right = 0;          // in tokens; 0 if the call is causal

  [[nodiscard]] constexpr bool present() const { return cache.data != nullptr; }
  [[nodiscard]] constexpr bool has_table() const { return batch.table.present(); }

  [[nodiscard]] constexpr TokenRange query_rows(int index) const {
    return batch.cu_seqlens_q.present()
               ? token_range(batch.cu_seqlens_q, index, batch.tokens)
               : TokenRange{index * batch.request_tokens, batch.request_tokens};
  }

  // Its `keys` and `first_position` count tokens. It needs a table.
  [[nodiscard]] constexpr Request request(int index) const {
    const TokenRange rows = query_rows(index);
    const int tokens = batch.seq_lens.clamped(index, 0, most_tokens);
    return {rows, tokens, tokens - rows.count};
  }

  // The rows of the cache that the request's token `index` may see, before any list narrows them.
  [[nodiscard]] constexpr Span visible_rows(const Request& request, int index) const {
    const int position = request.first_position + index;
    const int later = std::min(window_right, request.keys - 1 - position);
    const int own_end = std::max(position + 1, 0) / ratio;
    const int end = std::max(position + 1 + later, 0) / ratio;
    return {std::max(own_end - 1 - window_left, 0), end};
  }
};

}  // namespace foveal
