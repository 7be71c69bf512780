// The tiles' means, as the pooling kernel leaves them for the coarse kernel.
//
// They are stored in chunks of 8 channels, in the order in which a warp's lanes want them as
// operands of the tensor cores. So they go from L2 to registers in whole lines, without passing
// through shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/half.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "foveal/tensor.h"

// Launchers read this file too, and cannot include device code.
namespace foveal::arch {
struct Bytes16;
}

namespace foveal::gpu::video {

inline constexpr int kChunkChannels = 8;
inline constexpr int kItemRows = 32;  // query tiles that a block of the coarse kernel takes at once
inline constexpr int kStepKeys = 16;

// Heads are padded with zeros to this width.
constexpr int padded_dim(int head_dim) { return head_dim <= 64 ? 64 : 128; }

// Calls `body` with a value of the element type and the padded width as a constant.
template <class Body>
void with_instance(const AttentionProblem& problem, const Body& body) {
  const auto with_dim = [&](auto element) {
    if (padded_dim(problem.head_dim) == 64) {
      body(element, std::integral_constant<int, 64>{});
    } else {
      body(element, std::integral_constant<int, 128>{});
    }
  };
  if (problem.q.dtype == DType::float16) {
    with_dim(Half{});
  } else {
    with_dim(BFloat16{});
  }
}

// Where a word of a chunk of q lies, in words. One load of a warp is a whole left operand: 2 chunks
// of 16 tiles. Channels keep their order, so that the backward pass's sums round alike.
constexpr int query_word_index(int tile_idx, int chunk, int word, int tile_chunks) {
  const int load = tile_idx / 16 * (tile_chunks / 2) + chunk / 2;
  return (load * 32 + tile_idx % 8 * 4 + word) * 4 + chunk % 2 * 2 + tile_idx % 16 / 8;
}

// Likewise for k. One load of a warp is 4 chunks of 8 tiles.
constexpr int key_word_index(int tile_idx, int chunk, int word, int tile_chunks) {
  const int load = tile_idx / 8 * (tile_chunks / 4) + chunk / 4;
  return (load * 32 + tile_idx % 8 * 4 + word) * 4 + chunk % 4;
}

// Where a chunk of v lies. One load of a warp is 8 chunks of every other tile among 8.
constexpr int value_chunk_index(int tile_idx, int chunk, int tile_chunks) {
  const int load = tile_idx % kStepKeys / 8 * 2 + tile_idx % 2;
  return ((tile_idx / kStepKeys * (tile_chunks / 8) + chunk / 8) * 4 + load) * 32 + chunk % 8 * 4 +
         tile_idx % 8 / 2;
}

struct TileMeans {
  arch::Bytes16* chunks = nullptr;
  int heads = 0;
  int tiles = 0;  // with the padding, whose means are 0
  int tile_chunks = 0;

  template <class Chunk = arch::Bytes16>
  [[nodiscard]] constexpr Chunk* of_head(int batch, int head) const {
    return static_cast<Chunk*>(chunks) + (std::int64_t{batch} * heads + head) * tiles * tile_chunks;
  }
};

struct Means {
  TileMeans q;  // padded to a multiple of kItemRows
  TileMeans k;  // these two, of kStepKeys
  TileMeans v;
  const std::uint16_t* empty_keys = nullptr;  // for each tile of k: all ones if it has no token
};

}  // namespace foveal::gpu::video
