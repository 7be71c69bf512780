// A block takes one span of keys for one tile of rows; its warps share out the rows.
#include "kernels/masks/summarize.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/merge_problem.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/scratch.h"
#include "kernels/masks/bit_range.cuh"
#include "tile/elements.cuh"
#include "tile/key_bits.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using tile::kSpanWords;

constexpr int kWarps = 8;

struct SummaryParams {
  AttentionProblem problem;
  RowsShape shape;  // of the mask, with 1 along each axis that broadcasts
  RowsShape tiles;  // their counts, and the spans of a row
  int tile_tokens;
  int tile_heads;
  tile::MaskSummary summary;
  float* bias_copy;  // summary.bias, if that is not the mask itself
};

struct WarpFindings {
  std::uint32_t seen[kWarps][kSpanWords];
  std::uint32_t unchanged[kWarps][kSpanWords];
};

// A lane's 8 keys of one row, a bit each.
struct LaneBits {
  std::uint32_t visible = 0;
  std::uint32_t unchanged = 0;
};

FOVEAL_DEVICE LaneBits read_keys(const SummaryParams& params, int batch, int token, int head,
                                 int first) {
  const ElementMask& mask = params.problem.mask;
  const std::int64_t row_offset = mask.strides.offset(batch, token, head);
  LaneBits bits;
  if (first < 0 || first >= round_up(params.shape.width, tile::kSpanKeys)) return bits;
  // Keys past the end repeat the last; nothing reads their bits.
  const auto offset = [&](int i) {
    return row_offset + std::min(first + i, params.shape.width - 1) * mask.key_stride;
  };
  if (mask.dtype == DType::boolean) {
#pragma unroll
    for (int i = 0; i < kSpanWords; ++i) {
      if (static_cast<const std::uint8_t*>(mask.data)[offset(i)] != 0) bits.visible |= 1U << i;
    }
    return {bits.visible, bits.visible};
  }
  const ElementMask& copy = params.summary.bias;
  const bool copies =
      params.bias_copy != nullptr && (copy.key_stride != 0 || first < tile::kSpanKeys);
  const std::int64_t copy_offset = copy.strides.offset(batch, token, head) + first;
  tile::with_elements(mask.data, mask.dtype, [&](const auto* biases) {
#pragma unroll
    for (int i = 0; i < kSpanWords; ++i) {
      const float bias = arch::to_float(biases[offset(i)]);
      if (bias != -kInfinity) bits.visible |= 1U << i;
      if (copies) params.bias_copy[copy_offset + i] = bias;
      if (bias == 0) bits.unchanged |= 1U << i;
    }
  });
  return bits;
}

// The mask and the window together may hide a key from every row when neither does alone. A mask
// that is the same for all tokens cannot, since their windows join into one range.
FOVEAL_DEVICE std::uint32_t keys_in_range(const SummaryParams& params, const Sequence& sequence,
                                          int token, int first) {
  if (params.shape.tokens == 1) return ~0U;
  if (token >= sequence.live_queries) return 0;
  const Span keys =
      window_at(params.problem.options, sequence.q_offset + token - first).clamped(0, kSpanWords);
  return bits_between(keys.begin, keys.end);
}

// Gives lane p (and p + 8, ...) the span's word p.
FOVEAL_DEVICE std::uint32_t to_span_word(std::uint32_t lane_bits) {
  std::uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kSpanWords; ++i) {
    const std::uint32_t word = arch::ballot((lane_bits >> i & 1) != 0);
    if (tile::lane_index() % kSpanWords == i) own = word;
  }
  return own;
}

FOVEAL_KERNEL(kWarps* tile::kWarpThreads, 1)
void summarize_mask_kernel(const FOVEAL_GRID_CONSTANT SummaryParams params) {
  arch::allow_next_kernel();
  const RowsShape& tiles = params.tiles;
  const int span = arch::block_index() % tiles.width;
  const int tile_idx = arch::block_index() / tiles.width;
  const int head_tile = tile_idx % tiles.heads;
  const int token_tile = tile_idx / tiles.heads % tiles.tokens;
  const int batch = tile_idx / tiles.heads / tiles.tokens;
  const int first_token = token_tile * params.tile_tokens;
  const int tokens = std::min(params.tile_tokens, params.shape.tokens - first_token);
  const int heads = std::min(params.tile_heads, params.shape.heads);

  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const int word_idx = span * kSpanWords + lane;
  const int first_key = (span - 1) * tile::kSpanKeys + lane * kSpanWords;
  const Sequence sequence = params.problem.sequence(batch);
  LaneBits all_rows{.visible = 0, .unchanged = ~0U};
  // If the tile's last row sees every key, and with some bias, the other rows need not be read.
  bool is_known = false;
  if (params.summary.visible.words == nullptr && params.bias_copy == nullptr) {
    const int token = first_token + tokens - 1;
    const LaneBits last = read_keys(params, batch, token, head_tile * heads, first_key);
    const std::uint32_t keys =
        first_key < 0 ? 0 : bits_between(0, params.shape.width - first_key) & 0xFF;
    is_known =
        !arch::any_lane(
            (~(last.visible & keys_in_range(params, sequence, token, first_key)) & keys) != 0) &&
        (arch::any_lane((~last.unchanged & keys) != 0) || !arch::any_lane(keys != 0));
    if (is_known) all_rows = {last.visible, 0};
  }
#pragma unroll 2
  for (int row = warp; row < (is_known ? 0 : tokens * heads); row += kWarps) {
    const int token = first_token + row / heads;
    const int head = head_tile * heads + row % heads;
    const LaneBits bits = read_keys(params, batch, token, head, first_key);
    all_rows.visible |= bits.visible & keys_in_range(params, sequence, token, first_key);
    all_rows.unchanged &= bits.unchanged;
    if (params.summary.visible.words != nullptr) {
      const std::uint32_t word = to_span_word(bits.visible);
      if (lane < kSpanWords) params.summary.visible.row(batch, token, head)[word_idx] = word;
    }
  }

  auto& findings = arch::shared_storage<WarpFindings>();
  std::uint32_t seen = to_span_word(all_rows.visible);
  std::uint32_t unchanged = to_span_word(all_rows.unchanged);
  if (lane < kSpanWords) {
    findings.seen[warp][lane] = seen;
    findings.unchanged[warp][lane] = unchanged;
  }
  arch::sync_block();
  if (arch::thread_index() >= kSpanWords) return;
  for (int other = 1; other < kWarps; ++other) {
    seen |= findings.seen[other][lane];
    unchanged &= findings.unchanged[other][lane];
  }
  params.summary.seen.row(batch, token_tile, head_tile)[word_idx] = seen;
  params.summary.unchanged.row(batch, token_tile, head_tile)[word_idx] = unchanged;
}

}  // namespace

tile::MaskSummary summarize_mask(const AttentionProblem& problem, int tile_tokens, int tile_heads,
                                 const Context& context) {
  const Strides& strides = problem.mask.strides;
  const bool same_for_batch = strides.batch == 0 && (strides.token == 0 || !problem.is_ragged());
  const RowsShape shape{same_for_batch ? 1 : problem.batch,
                        strides.token == 0 ? 1 : problem.q_tokens,
                        strides.head == 0 ? 1 : problem.heads, problem.kv_tokens};
  const int spans = tile::spans_for(problem.kv_tokens);
  const RowsShape tiles{shape.batch, ceil_div(shape.tokens, tile_tokens),
                        ceil_div(shape.heads, tile_heads), spans};

  const int row_words = spans * kSpanWords;
  const bool boolean = problem.mask.dtype == DType::boolean;
  auto* next_free = scratch<std::uint32_t>(
      context, (2 * tiles.rows() + (boolean ? shape.rows() : 0)) * row_words);
  const auto take_bits = [&](RowsShape rows) {
    rows.width = row_words;
    const tile::KeyBits bits{next_free, used_strides(rows.contiguous_strides(), rows)};
    next_free += rows.rows() * row_words;
    return bits;
  };
  tile::MaskSummary summary{
      .bias = problem.mask.dtype == DType::boolean ? ElementMask{} : problem.mask,
      .visible = boolean ? take_bits(shape) : tile::KeyBits{},
      .seen = take_bits(tiles),
      .unchanged = take_bits(tiles)};
  summary.real = summary.seen;

  float* bias_copy = nullptr;
  const ElementMask& mask = problem.mask;
  const bool usable_type = mask.dtype == DType::float32 || mask.dtype == problem.q.dtype;
  if (!boolean && (mask.key_stride != 1 || !usable_type)) {
    RowsShape copy = shape;
    copy.width = mask.key_stride == 0 ? tile::kSpanKeys : round_up(shape.width, tile::kSpanKeys);
    bias_copy = scratch<float>(context, copy.rows() * copy.width);
    summary.bias = {bias_copy, DType::float32, used_strides(copy.contiguous_strides(), copy),
                    mask.key_stride == 0 ? 0 : 1};
  }

  arch::launch<summarize_mask_kernel>(
      {.blocks = static_cast<int>(tiles.rows() * spans),
       .threads = kWarps * tile::kWarpThreads,
       .shared_bytes = sizeof(WarpFindings)},
      context.stream,
      SummaryParams{problem, shape, tiles, tile_tokens, tile_heads, summary, bias_copy});
  return summary;
}

}  // namespace foveal::gpu
