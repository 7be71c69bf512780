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
#include "kernels/masks/tile_findings.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kLoadsInFlight = 8;

struct ReduceParams {
  BlockDigest::Params digest;
  RowsShape grid;  // its tokens are a batch entry's tiles, and its heads the pieces of a row
  Divisor tile_heads;
  int chunk_lanes_log2;
};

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
  found.join_lanes(chunk_lanes);
  if (row_lane == 0 && at.word < digest.row_words) found.store(digest, at);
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
