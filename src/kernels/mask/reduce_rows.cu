// A warp takes some neighbouring words of one tile of rows. Its lanes share out the words, and if
// the tile has many rows, those too.
#include "kernels/mask/reduce_rows.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/merge_problem.h"
#include "kernels/support/row_grid.cuh"
#include "tile/key_bits.h"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using tile::kSpanKeys;
using tile::kSpanWords;

constexpr int kLoadsInFlight = 8;

struct ReduceParams {
  BlockDigest::Params digest;
  RowsShape grid;  // its tokens are a batch entry's tiles, and its heads the pieces of a row
  Divisor tile_heads;
  int word_lanes_log2;
};

// Bit i says whether the window of one of the tokens from `first` up to `end` holds key + 8 * i.
FOVEAL_DEVICE std::uint32_t keys_in_windows(const AttentionProblem& problem,
                                            const Sequence& sequence, int first, int end, int key) {
  const auto bits_from = [&](std::int64_t limit) {
    return tile::every_eighth_from(
        0, static_cast<int>(std::clamp<std::int64_t>(limit - key, 0, int{kSpanKeys})));
  };
  return bits_from(sequence.q_offset + first - problem.window_left) &
         ~bits_from(sequence.q_offset + end + problem.window_right);
}

template <bool Windowed>
FOVEAL_KERNEL(kRowGridThreads, 8)
void reduce_rows_kernel(const FOVEAL_GRID_CONSTANT ReduceParams params) {
  const BlockDigest::Params& digest = params.digest;
  const tile::MaskSummary& summary = digest.summary;
  arch::allow_next_kernel();
  const GridRow place(params.grid);
  const int batch = place.batch;
  const int head_tile = place.token % digest.head_tiles;
  const int token_tile = digest.tiles.first + place.token / digest.head_tiles;
  const int word_lanes = 1 << params.word_lanes_log2;
  const int row_lane = tile::lane_index() >> params.word_lanes_log2;
  const int row_lanes = tile::kWarpThreads >> params.word_lanes_log2;
  const int word = place.head * word_lanes + (tile::lane_index() & (word_lanes - 1));
  const int key = (word / kSpanWords - 1) * kSpanKeys + word % kSpanWords;
  if (batch >= digest.batches) return;

  // Rows past the live ones see nothing, and the dense kernel hides their keys itself.
  const Sequence sequence = digest.problem.sequence(batch);
  const int first_token = token_tile * digest.tile_tokens;
  const int end_token = std::min(first_token + digest.tile_tokens, sequence.live_queries);
  const int first_row = first_token / summary.row_tokens;
  const int rows = first_token < end_token && word < digest.row_words
                       ? ((end_token - 1) / summary.row_tokens + 1 - first_row) * digest.tile_heads
                       : 0;
  const std::uint32_t* const visible =
      summary.visible.row(batch, first_row, head_tile * digest.tile_heads) + word;

  std::uint32_t seen = 0;
  std::uint32_t unchanged = ~0U;
  arch::wait_for_previous_kernel();
#pragma unroll 1
  for (int first = row_lane; first < rows; first += kLoadsInFlight * row_lanes) {
    // Past the end, the last row counts again.
    const auto row_of = [&](int i) { return std::min(first + i * row_lanes, rows - 1); };
    std::uint32_t bits[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      bits[i] = visible[summary.visible.strides.offset(0, row_of(i) / params.tile_heads,
                                                       row_of(i) % params.tile_heads)];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      unchanged &= bits[i];
      if constexpr (Windowed) {
        const int row_tokens = summary.row_tokens.value();
        const int token = (first_row + row_of(i) / params.tile_heads) * row_tokens;
        bits[i] &= keys_in_windows(digest.problem, sequence, std::max(token, first_token),
                                   token + std::min(row_tokens, end_token - token), key);
      }
      seen |= bits[i];
    }
  }
  for (int distance = word_lanes; distance < tile::kWarpThreads; distance *= 2) {
    seen |= arch::shuffle_xor(seen, distance);
    unchanged &= arch::shuffle_xor(unchanged, distance);
  }

  if (row_lane != 0 || word >= digest.row_words) return;
  summary.seen.row(batch, token_tile, head_tile)[word] = seen;
  summary.unchanged.row(batch, token_tile, head_tile)[word] = unchanged;
  // Past the tensor's end the copy engine gives zeros.
  const std::uint32_t real =
      seen | (token_tile == 0 ? tile::every_eighth_from(key, digest.problem.kv_tokens) : 0);
  if (real == 0) return;
  const int first_of_group = head_tile - head_tile % digest.group_head_tiles;
#pragma unroll 1
  for (int i = 0; i < digest.group_head_tiles; ++i)
    arch::atomic_or(summary.real.row(batch, 0, first_of_group + i) + word, real);
}

}  // namespace

void reduce_rows(const BlockDigest::Params& digest, void* stream) {
  const int tile_rows =
      ceil_div(digest.tile_tokens, digest.summary.row_tokens.value()) * digest.tile_heads;
  const auto row_lanes = std::bit_ceil<unsigned>(std::min(ceil_div(tile_rows, kLoadsInFlight), 8));
  const unsigned word_lanes = tile::kWarpThreads / row_lanes;
  const RowsShape grid{digest.batches, digest.tiles.count * digest.head_tiles.value(),
                       ceil_div(digest.row_words, static_cast<int>(word_lanes)), 1};
  const ReduceParams params{digest, grid, Divisor(digest.tile_heads), std::countr_zero(word_lanes)};
  arch::LaunchShape shape = row_grid(grid);
  shape.overlap_previous = true;
  if (digest.problem.window_left < kUnbounded || digest.problem.window_right < kUnbounded) {
    arch::launch<reduce_rows_kernel<true>>(shape, stream, params);
  } else {
    arch::launch<reduce_rows_kernel<false>>(shape, stream, params);
  }
}

}  // namespace foveal::gpu
