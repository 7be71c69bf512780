// Rows of one bit per key, arranged for the fragments' columns.
//
// A thread's columns are every eighth key, from any starting key. So a row is cut into spans of
// 256 keys, and a span into 8 words: word p has the keys p, p + 8, p + 16 and so on. A span of
// zeros on each side lets a tile start before key 0, or read a word past the last.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"

namespace foveal::tile {

inline constexpr int kSpanWords = 8;
inline constexpr int kSpanKeys = 32 * kSpanWords;

constexpr int spans_for(int keys) { return ceil_div(keys, kSpanKeys) + 2; }

struct KeyBits {
  std::uint32_t* words = nullptr;
  Strides strides{};    // 0 along an axis that broadcasts
  int first_token = 0;  // earlier rows are not stored

  [[nodiscard]] constexpr std::uint32_t* row(int batch, int token, int head) const {
    return words + strides.offset(batch, token - first_token, head);
  }
};

// An element mask or a block pattern, digested for a kernel whose tiles are some tokens by some
// heads.
struct MaskSummary {
  // An additive mask, in fp32 or the inputs' type, with a tile's keys adjacent. If its key stride
  // is 0, every tile reads the same kSpanKeys elements.
  ElementMask bias{};
  KeyBits visible{};  // by (batch, token / row_tokens, head); not for an additive mask
  Divisor row_tokens{};
  KeyBits seen{};       // by (batch, token tile, head group): some row of the tile sees the key
  KeyBits unchanged{};  // likewise: every row sees it, with no bias
  KeyBits real{};       // likewise: the key's value may be used. The others' may hold NaN
};

}  // namespace foveal::tile
