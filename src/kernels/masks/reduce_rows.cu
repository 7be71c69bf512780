// A warp takes a piece of one tile's rows. Its lanes share out the piece's chunks of 4 words, and
// if the tile has many rows, those too.
#include "kernels/masks/reduce_rows.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/merge_problem.h"
#include "kernels/common/row_grid.cuh"
#include "tile/key_bits.h"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using tile::kSpanKeys;
using tile::kSpanWords;

constexpr int kLoadsInFlight = 8;
constexpr int kChunkWords = 4;

struct ReduceParams {
  BlockDigest::Params digest;
  RowsShape grid;  // its tokens are a batch entry's tiles, and its heads the pieces of a row
  Divisor tile_heads;
  int chunk_lanes_log2;
};

// A tile's rows in `visible`, heads fastest, and the chunk of each that this lane takes.
struct TileRows {
  int batch;
  int token_tile;
  int head_tile;
  int word;  // the chunk's first

  // Of the first bit of word j.
  [[nodiscard]] FOVEAL_DEVICE int key(int j) const {
    return (word / kSpanWords - 1) * kSpanKeys + word % kSpanWords + j;
  }
};

struct Findings {
  arch::Bytes16 seen{};
  arch::Bytes16 unchanged{{~0U, ~0U, ~0U, ~0U}};
};

// Clears the keys that lie in no window of the tokens from `first` up to `end`.
FOVEAL_DEVICE void keep_windows(arch::Bytes16& bits, const AttentionProblem& problem,
                                const Sequence& sequence, int first, int end, int first_key) {
  const Span keys = window_at(problem.options, sequence.q_offset + first - first_key, end - first)
                        .clamped(0, kSpanKeys);
#pragma unroll
  for (int j = 0; j < kChunkWords; ++j)
    bits.words[j] &= tile::every_eighth_from(j, keys.begin) & ~tile::every_eighth_from(j, keys.end);
}

// Over every `stride`-th row from `first`. Rows past the live ones do not count: the dense kernel
// hides their keys itself.
template <bool Windowed>
FOVEAL_DEVICE Findings read_rows(const ReduceParams& params, const TileRows& at, int first,
                                 int stride) {
  const BlockDigest::Params& digest = params.digest;
  const Divisor& row_tokens = digest.summary.row_tokens;
  const Sequence sequence = digest.problem.sequence(at.batch);
  const int first_token = at.token_tile * digest.tile_tokens;
  const int end_token = std::min(first_token + digest.tile_tokens, sequence.live_queries);
  const int first_row = first_token / row_tokens;
  const int rows = first_token < end_token && at.word < digest.row_words
                       ? ((end_token - 1) / row_tokens + 1 - first_row) * digest.tile_heads
                       : 0;
  const std::uint32_t* const visible =
      digest.summary.visible.row(at.batch, first_row, at.head_tile * digest.tile_heads) + at.word;
  const int other_heads = digest.heads.value() - digest.tile_heads;

  Findings found;
  arch::wait_for_previous_kernel();
#pragma unroll 1
  for (; first < rows; first += kLoadsInFlight * stride) {
    // Past the end, the last row counts again.
    const auto row_of = [&](int i) { return std::min(first + i * stride, rows - 1); };
    arch::Bytes16 bits[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int stored_row = row_of(i) + row_of(i) / params.tile_heads * other_heads;
      bits[i] = *reinterpret_cast<const arch::Bytes16*>(visible + std::int64_t{stored_row} *
                                                                      digest.row_words);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kChunkWords; ++j) found.unchanged.words[j] &= bits[i].words[j];
      if constexpr (Windowed) {
        const int token = (first_row + row_of(i) / params.tile_heads) * row_tokens.value();
        keep_windows(bits[i], digest.problem, sequence, std::max(token, first_token),
                     token + std::min(row_tokens.value(), end_token - token), at.key(0));
      }
#pragma unroll
      for (int j = 0; j < kChunkWords; ++j) found.seen.words[j] |= bits[i].words[j];
    }
  }
  return found;
}

// A key that one head sees is real for all that share its KV head. So are those past the tensor's
// end, where TMA gives zeros.
FOVEAL_DEVICE void add_real_keys(const BlockDigest::Params& digest, const TileRows& at,
                                 const arch::Bytes16& seen) {
  const int first = at.head_tile - at.head_tile % digest.group_head_tiles;
#pragma unroll 1
  for (int head_tile = first; head_tile < first + digest.group_head_tiles.value(); ++head_tile) {
    std::uint32_t* const real = digest.summary.real.row(at.batch, 0, head_tile) + at.word;
#pragma unroll
    for (int j = 0; j < kChunkWords; ++j) {
      std::uint32_t bits = seen.words[j];
      if (at.token_tile == 0) bits |= tile::every_eighth_from(at.key(j), digest.problem.kv_tokens);
      if (bits != 0) arch::atomic_or(real + j, bits);
    }
  }
}

template <bool Windowed>
FOVEAL_KERNEL(kRowGridThreads, 6)
void reduce_rows_kernel(const FOVEAL_GRID_CONSTANT ReduceParams params) {
  const BlockDigest::Params& digest = params.digest;
  arch::allow_next_kernel();
  const GridRow place(params.grid);
  if (place.batch >= digest.batches) return;
  const int chunk_lanes = 1 << params.chunk_lanes_log2;
  const int row_lane = tile::lane_index() >> params.chunk_lanes_log2;
  const int chunk = place.head * chunk_lanes + (tile::lane_index() & (chunk_lanes - 1));
  const TileRows at{.batch = place.batch,
                    .token_tile = digest.tiles.first + place.token / digest.head_tiles,
                    .head_tile = place.token % digest.head_tiles,
                    .word = chunk * kChunkWords};

  Findings found =
      read_rows<Windowed>(params, at, row_lane, tile::kWarpThreads >> params.chunk_lanes_log2);
#pragma unroll 1
  for (int distance = chunk_lanes; distance < tile::kWarpThreads; distance *= 2) {
#pragma unroll
    for (int j = 0; j < kChunkWords; ++j) {
      found.seen.words[j] |= arch::shuffle_xor(found.seen.words[j], distance);
      found.unchanged.words[j] &= arch::shuffle_xor(found.unchanged.words[j], distance);
    }
  }

  if (row_lane != 0 || at.word >= digest.row_words) return;
  const auto store = [&](const tile::KeyBits& rows, const arch::Bytes16& bits) {
    arch::store_global(rows.row(at.batch, at.token_tile, at.head_tile) + at.word, bits);
  };
  store(digest.summary.seen, found.seen);
  store(digest.summary.unchanged, found.unchanged);
  add_real_keys(digest, at, found.seen);
}

}  // namespace

void reduce_rows(const BlockDigest::Params& digest, void* stream) {
  const int tile_rows =
      ceil_div(digest.tile_tokens, digest.summary.row_tokens.value()) * digest.tile_heads;
  const auto row_lanes = std::bit_ceil<unsigned>(std::min(ceil_div(tile_rows, kLoadsInFlight), 16));
  const unsigned chunk_lanes = tile::kWarpThreads / row_lanes;
  const RowsShape grid{digest.batches, digest.tiles.count * digest.head_tiles.value(),
                       ceil_div(digest.row_words / kChunkWords, static_cast<int>(chunk_lanes)), 1};
  const ReduceParams params{digest, grid, Divisor(digest.tile_heads),
                            std::countr_zero(chunk_lanes)};
  arch::LaunchShape shape = row_grid(grid);
  shape.overlap_previous = true;
  if (has_window(digest.problem)) {
    arch::launch<reduce_rows_kernel<true>>(shape, stream, params);
  } else {
    arch::launch<reduce_rows_kernel<false>>(shape, stream, params);
  }
}

}  // namespace foveal::gpu
