// A warp takes the mean of one tile of one head of q, k or v.
#include "kernels/video/pool.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/merge_problem.h"
#include "core/tiling.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/scratch.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::video {
namespace {

constexpr int kLoadsInFlight = 8;

struct Source {
  Tiling tiling;
  Rows tokens;
  Rows copy;  // in tile order; absent if not wanted
  TileMeans means;
};

enum SourceIdx : std::uint8_t { kQueries, kKeys, kValues };

struct PoolParams {
  Source sources[3];
  RowsShape grid;  // its tokens are tiles, and its heads those of q, k and v in turn
  std::uint16_t* empty_keys;
};

// Lanes share out a token's chunks, and groups of `TileChunks` lanes share out the tokens.
template <class T, int TileChunks>
FOVEAL_DEVICE void add_tokens(float (&sums)[kChunkChannels], const Source& source,
                              const TileBox& box, int batch, int head, int head_dim) {
  constexpr int kLoadTokens = tile::kWarpThreads / TileChunks;
  const int lane = tile::lane_index();
  const int channel = lane % TileChunks * kChunkChannels;
  const int own_tokens = channel < head_dim ? box.size : 0;
  const T* const tokens = static_cast<const T*>(source.tokens.data) +
                          source.tokens.strides.offset(batch, 0, head) + channel;
  const std::int64_t copy_offset =
      source.copy.strides.offset(batch, box.tokens_before, head) + channel;

#pragma unroll 1
  for (int first = 0; first < box.size; first += kLoadsInFlight * kLoadTokens) {
    // Finding a token takes two divisions, so each lane does it for one slot.
    const int lane_token = box.token(std::min(first + lane, box.size - 1));
    arch::Bytes16 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int slot = i * kLoadTokens + lane / TileChunks;
      const T* const address =
          tokens + arch::shuffle(lane_token, slot) * source.tokens.strides.token;
      loaded[i] = first + slot < own_tokens ? arch::load_streaming(address) : arch::Bytes16{};
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int slot = first + i * kLoadTokens + lane / TileChunks;
      if (source.copy.data != nullptr && slot < own_tokens) {
        arch::store_global(static_cast<T*>(source.copy.data) + copy_offset + slot * head_dim,
                           loaded[i]);
      }
#pragma unroll
      for (int j = 0; j < kChunkChannels; ++j)
        sums[j] += tile::unpack<T>(loaded[i].words[j / 2], j % 2);
    }
  }
}

// This lane's chunk of it.
FOVEAL_DEVICE void store_mean(arch::Bytes16* means, int source_idx, int tile_idx, int tile_chunks,
                              const arch::Bytes16& mean) {
  const int chunk = tile::lane_index();
  if (source_idx == kValues) {
    arch::store_global(means + value_chunk_index(tile_idx, chunk, tile_chunks), mean);
    return;
  }
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int index = source_idx == kQueries ? query_word_index(tile_idx, chunk, word, tile_chunks)
                                             : key_word_index(tile_idx, chunk, word, tile_chunks);
    means[index / 4].words[index % 4] = mean.words[word];
  }
}

template <class T, int Dim>
FOVEAL_KERNEL(kRowGridThreads, 8)
void pool_kernel(const FOVEAL_GRID_CONSTANT PoolParams params) {
  constexpr int kTileChunks = Dim / kChunkChannels;
  arch::allow_next_kernel();
  const GridRow row(params.grid);
  const int tile_idx = row.token;
  int head = row.head;
  int source_idx = kQueries;
  for (; head >= params.sources[source_idx].means.heads; ++source_idx)
    head -= params.sources[source_idx].means.heads;
  const Source& source = params.sources[source_idx];
  if (row.batch >= params.grid.batch || tile_idx >= source.means.tiles) return;

  const TileBox box = tile_idx < source.tiling.count ? source.tiling.box(tile_idx) : TileBox{};
  float sums[kChunkChannels] = {};
  add_tokens<T, kTileChunks>(sums, source, box, row.batch, head, params.grid.width);
#pragma unroll
  for (int i = 0; i < kChunkChannels; ++i) {
#pragma unroll
    for (int distance = kTileChunks; distance < tile::kWarpThreads; distance *= 2)
      sums[i] += arch::shuffle_xor(sums[i], distance);
  }

  const int chunk = tile::lane_index();
  if (chunk >= kTileChunks) return;
  const auto size = static_cast<float>(std::max(box.size, 1));
  arch::Bytes16 mean;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    mean.words[i] = arch::pack<T>(sums[2 * i] / size, sums[2 * i + 1] / size);
  store_mean(source.means.of_head(row.batch, head), source_idx, tile_idx, kTileChunks, mean);
  if (source_idx == kKeys && row.batch == 0 && head == 0 && chunk == 0)
    params.empty_keys[tile_idx] = box.size == 0 ? 0xFFFF : 0;
}

// Head-major, so that a tile's keys are adjacent.
Rows room_for_copy(const AttentionProblem& problem, const Context& context) {
  const std::int64_t head_stride = std::int64_t{problem.kv_tokens} * problem.head_dim;
  const std::int64_t batch_stride = head_stride * problem.kv_heads;
  return {scratch<std::uint16_t>(context, batch_stride * problem.batch),
          problem.k.dtype,
          {.batch = batch_stride, .token = problem.head_dim, .head = head_stride}};
}

}  // namespace

Pooled pool(const VideoProblem& problem, const Context& context) {
  const AttentionProblem& attention = problem.attention;
  const auto room_for_means = [&](int heads, int tiles) {
    const int tile_chunks = padded_dim(attention.head_dim) / kChunkChannels;
    const std::int64_t chunks = std::int64_t{attention.batch} * heads * tiles * tile_chunks;
    return TileMeans{scratch<arch::Bytes16>(context, chunks), heads, tiles, tile_chunks};
  };
  const int query_tiles = round_up(problem.queries.count, kItemRows);
  const int key_tiles = round_up(std::max(problem.keys.count, 1), kStepKeys);
  auto* const empty_keys = scratch<std::uint16_t>(context, key_tiles);
  const Means means{.q = room_for_means(attention.heads, query_tiles),
                    .k = room_for_means(attention.kv_heads, key_tiles),
                    .v = room_for_means(attention.kv_heads, key_tiles),
                    .empty_keys = empty_keys};

  const bool copies = problem.keys.is_raster() && attention.kv_tokens > 0;
  const Rows k_copy = copies ? room_for_copy(attention, context) : Rows{};
  const Rows v_copy = copies ? room_for_copy(attention, context) : Rows{};
  const PoolParams params{.sources = {{problem.queries, attention.q, {}, means.q},
                                      {problem.keys, attention.k, k_copy, means.k},
                                      {problem.keys, attention.v, v_copy, means.v}},
                          .grid = {attention.batch, std::max(query_tiles, key_tiles),
                                   attention.heads + 2 * attention.kv_heads, attention.head_dim},
                          .empty_keys = empty_keys};
  with_instance(attention, [&]<class T>(T /*element*/, auto dim) {
    arch::launch<pool_kernel<T, decltype(dim)::value>>(row_grid(params.grid), context.stream,
                                                       params);
  });
  return {means, copies ? k_copy : attention.k, copies ? v_copy : attention.v};
}

}  // namespace foveal::gpu::video
