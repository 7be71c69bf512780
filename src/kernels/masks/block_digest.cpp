#include "kernels/masks/block_digest.h"

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/scratch.h"
#include "kernels/masks/listed_spans.h"
#include "kernels/masks/mark_blocks.h"
#include "kernels/masks/reduce_rows.h"
#include "tile/key_bits.h"

namespace foveal::gpu {
namespace {

using Count = std::int64_t;

// It also keeps the kernels' grids, and their indices, within an int.
constexpr Count kMostBandWords = Count{1} << 28;

Count input_words(const AttentionProblem& problem) {
  const Count elements = problem.q_shape().rows() * problem.head_dim +
                         problem.k_shape().rows() * (problem.head_dim + problem.value_dim);
  return elements * size_of(problem.q.dtype) / 4;
}

}  // namespace

BlockDigest::BlockDigest(const AttentionProblem& problem, int tile_tokens, int tile_heads,
                         int tile_keys, int least_tiles, const Context& context) {
  const BlockPattern& pattern = problem.blocks;
  const int batches = pattern.varies_by_batch() || problem.is_ragged() ? problem.batch : 1;
  const int heads = pattern.varies_by_head() ? problem.heads : 1;
  const int head_tiles = ceil_div(heads, tile_heads);
  const int row_tokens = pattern.inner != nullptr ? 1 : pattern.block_rows;
  const int row_words = tile::spans_for(problem.kv_tokens) * tile::kSpanWords;

  const int tiles = ceil_div(problem.q_tokens, tile_tokens);
  const Count rows = ceil_div<Count>(problem.q_tokens, row_tokens);
  const Count all_words = (rows * heads + Count{2} * tiles * head_tiles) * batches * row_words;
  const Count bands = ceil_div(all_words, std::min(input_words(problem), kMostBandWords));
  band_tiles_ =
      std::min(std::max(static_cast<int>(ceil_div<Count>(tiles, bands)), least_tiles), tiles);
  // A band may start inside a row.
  const Count band_rows =
      std::min(ceil_div<Count>(Count{band_tiles_} * tile_tokens, row_tokens) + 1, rows);

  const Count stored_rows = band_rows * heads + (Count{2} * band_tiles_ + 1) * head_tiles;
  auto* next_free = scratch<std::uint32_t>(context, stored_rows * batches * row_words + 1);
  const auto take_bits = [&](Count token_count, int head_count) {
    const Count token_stride = Count{head_count} * row_words;
    const tile::KeyBits bits{next_free,
                             {.batch = batches > 1 ? token_count * token_stride : 0,
                              .token = token_count > 1 ? token_stride : 0,
                              .head = head_count > 1 ? row_words : 0}};
    next_free += batches * token_count * token_stride;
    return bits;
  };
  params_ = {.problem = problem,
             .summary = {.visible = take_bits(band_rows, heads),
                         .row_tokens = Divisor(row_tokens),
                         .seen = take_bits(band_tiles_, head_tiles),
                         .unchanged = take_bits(band_tiles_, head_tiles),
                         .real = take_bits(1, head_tiles)},
             .counter = next_free,
             .batches = batches,
             .heads = Divisor(heads),
             .head_tiles = Divisor(head_tiles),
             .tile_heads = std::min(tile_heads, heads),
             .group_head_tiles = Divisor(heads > 1 ? heads / problem.kv_heads / tile_heads : 1),
             .tile_tokens = tile_tokens,
             .tile_keys = tile_keys,
             .row_words = row_words};
}

tile::MaskSummary BlockDigest::summarize(TokenRange band, void* stream) const {
  Params params = params_;
  tile::MaskSummary& summary = params.summary;
  const int end = std::min((band.first + band.count) * params.tile_tokens, params.problem.q_tokens);
  const int first_row = band.first * params.tile_tokens / summary.row_tokens;
  params.rows = {first_row, (end - 1) / summary.row_tokens + 1 - first_row};
  params.tiles = band;
  summary.visible.first_token = first_row;
  summary.seen.first_token = band.first;
  summary.unchanged.first_token = band.first;
  if (has_large_inner_masks(params.problem.blocks)) {
    digest_listed_spans(params, stream);
  } else {
    mark_blocks(params, stream);
    reduce_rows(params, stream);
  }
  return summary;
}

}  // namespace foveal::gpu
