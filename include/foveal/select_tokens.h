// The lightning indexer. A token's score for row j of a cache is the sum over its heads h of
// weights[h] * max(index_q[h] . row j, 0), times the row's scale.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/latents.h"
#include "foveal/paged.h"
#include "foveal/tensor.h"

namespace foveal {

struct SelectTokensArgs {
  Tensor index_q;    // [T, H, 128], with 1 to 128 heads; e4m3 or 16-bit, or fp32 on the CPU
  Tensor weights;    // fp32 [T, H]
  Latents keys;      // of 128 channels, with a table, and without lists or a window
  Tensor out;        // int32 [T, topk]
  QueryRows rows{};  // without prefix_lens
  std::int64_t topk = 0;
};

struct ScoreTokensArgs {
  Tensor index_q;  // as in SelectTokensArgs
  Tensor weights;
  Tensor cache;                         // as in Latents, or [N, 128] without a table
  std::optional<Tensor> scale{};        // as in Latents, or fp32 [N] without a table
  std::optional<Tensor> block_table{};  // [B, columns]; each request has T / B tokens

  // [T]: a token scores the rows from its start, or 0, up to its end.
  std::optional<Tensor> starts{};
  Tensor ends;

  Tensor scores;            // fp32 [T, columns], with adjacent columns; the others are not touched
  bool from_start = false;  // a token's first column is for the row at its start, and not for row 0
};

// Lists the `topk` best rows that each token sees, in ascending order, and then -1 if it sees
// fewer. The lower row wins a tie, and a score that is NaN ranks last.
FOVEAL_API void select_tokens(const SelectTokensArgs& args, const Context& context = {});

// The scores alone.
FOVEAL_API void score_tokens(const ScoreTokensArgs& args, const Context& context = {});

}  // namespace foveal
