// A paged cache with one head, and which of its rows each token sees.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/attention.h"
#include "foveal/tensor.h"

namespace foveal {

// A cache is [pages, P, 1, last] or [pages, P, last], with any stride between its pages. Its type
// and last axis give its format. The bytes of a packed cache are passed as float8_e4m3, and a value
// is its code times its scale.
//
//   last           channels  holds
//   576, 512, 128  last      plain rows of the queries' type, or of e4m3 with one `scale`
//   656            576       in a row: 512 e4m3, an fp32 scale for each 128 of them, and 64 bf16
//   528            512       in a row: 512 e4m3, and an fp32 scale for each 128 of them
//   584            512       in a page: P rows of 448 e4m3 and 64 bf16, and then P rows of 8 bytes,
//                            which are an e8m0 scale for each 64 codes, and a pad
//   132            128       in a page: P rows of 128 e4m3, and then P fp32 scales
//
// The token at position p of its request sees the rows before (p + 1) / ratio. Index tensors are
// int32 or int64.
struct Latents {
  Tensor cache;
  std::optional<Tensor> scale{};  // one fp32 number, for a plain e4m3 cache; 1 if absent

  // These go together. Without them `tokens` are slots, page * P + row, and nothing is causal.
  std::optional<Tensor> block_table{};  // [B, columns]: row j is in page block_table[b, j / P]
  std::optional<Tensor> seq_lens{};     // [B] numbers of tokens, the new ones included

  // [T, k]: the only rows that each token may see. A negative entry pads, and a repeated one counts
  // each time.
  std::optional<Tensor> tokens{};
  std::optional<Tensor> counts{};  // [T]: how many of a list's first entries count

  Window window{};         // a token sees its last row, and `left` rows before that
  std::int64_t ratio = 1;  // the tokens for each row
};

}  // namespace foveal
