// What the rows of one tile say about some keys, as both digests of a block pattern gather it.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "kernels/masks/block_digest.h"
#include "tile/key_bits.h"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {

inline constexpr int kChunkWords = 4;

// A tile's rows in `visible`, heads fastest, and one chunk of each.
struct TileRows {
  int batch;
  int token_tile;
  int head_tile;
  int word;  // the chunk's first

  // Of the first bit of word j.
  [[nodiscard]] FOVEAL_DEVICE int key(int j) const {
    return (word / tile::kSpanWords - 1) * tile::kSpanKeys + word % tile::kSpanWords + j;
  }
};

// Clears the keys outside `keys`, which count from the chunk's first.
FOVEAL_DEVICE void keep_keys(arch::Bytes16& bits, Span keys) {
#pragma unroll
  for (int j = 0; j < kChunkWords; ++j)
    bits.words[j] &= tile::every_eighth_from(j, keys.begin) & ~tile::every_eighth_from(j, keys.end);
}

// Clears the keys that lie in no window of the tokens from `first` up to `end`.
FOVEAL_DEVICE void keep_windows(arch::Bytes16& bits, const AttentionProblem& problem,
                                const Sequence& sequence, int first, int end, int first_key) {
  keep_keys(bits, window_at(problem.options, sequence.q_offset + first - first_key, end - first)
                      .clamped(0, tile::kSpanKeys));
}

struct Findings {
  arch::Bytes16 seen{};
  arch::Bytes16 unchanged{{~0U, ~0U, ~0U, ~0U}};

  FOVEAL_DEVICE void join(const Findings& other) {
#pragma unroll
    for (int j = 0; j < kChunkWords; ++j) {
      seen.words[j] |= other.seen.words[j];
      unchanged.words[j] &= other.unchanged.words[j];
    }
  }

  // With those of the lanes that are a multiple of `distance` away.
  FOVEAL_DEVICE void join_lanes(int distance) {
#pragma unroll 1
    for (; distance < tile::kWarpThreads; distance *= 2) {
#pragma unroll
      for (int j = 0; j < kChunkWords; ++j) {
        seen.words[j] |= arch::shuffle_xor(seen.words[j], distance);
        unchanged.words[j] &= arch::shuffle_xor(unchanged.words[j], distance);
      }
    }
  }

  // A key that one head sees is real for all that share its KV head.
  FOVEAL_DEVICE void store(const BlockDigest::Params& digest, const TileRows& at) const {
    const tile::MaskSummary& summary = digest.summary;
    arch::store_global(summary.seen.row(at.batch, at.token_tile, at.head_tile) + at.word, seen);
    arch::store_global(summary.unchanged.row(at.batch, at.token_tile, at.head_tile) + at.word,
                       unchanged);
    const int first = at.head_tile - at.head_tile % digest.group_head_tiles;
#pragma unroll 1
    for (int head_tile = first; head_tile < first + digest.group_head_tiles.value(); ++head_tile) {
      std::uint32_t* const real = summary.real.row(at.batch, 0, head_tile) + at.word;
#pragma unroll
      for (int j = 0; j < kChunkWords; ++j) {
        if (seen.words[j] != 0) arch::atomic_or(real + j, seen.words[j]);
      }
    }
  }
};

// What a chunk of `real` starts as: the keys past the tensor's end, where TMA gives zeros.
FOVEAL_DEVICE arch::Bytes16 keys_past_end(const AttentionProblem& problem, int word) {
  const TileRows at{.batch = 0, .token_tile = 0, .head_tile = 0, .word = word};
  arch::Bytes16 bits{};
#pragma unroll
  for (int j = 0; j < kChunkWords; ++j)
    bits.words[j] = tile::every_eighth_from(at.key(j), problem.kv_tokens);
  return bits;
}

}  // namespace foveal::gpu
