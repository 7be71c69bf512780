// What the host hands to Hopper's backward kernels.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/common/row_terms.h"
#include "kernels/masks/tile_marks.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kPieceTokens = 16;
inline constexpr int kTilePieces = kTileTokens / kPieceTokens;

// Wider heads leave registers for only one gradient, and take the two-pass kernel.
inline constexpr int kMostPairedHead = 128;

// One side's two tensors; see key_map.h.
struct PairMaps {
  arch::TensorMap scored;  // q or k
  arch::TensorMap valued;  // d_out or v
};

struct Params {
  PairMaps query_tiles{};
  PairMaps key_tiles{};
  AttentionProblem problem{};
  InputGradients gradients{};
  RowTerms terms{};
  tile::LogitScale scale{};
  TileSlots query_slots{};
  TileSlots key_slots{};
  int group_heads = 1;
};

// d_q in fp32, as the one-pass kernel adds to it: [head, slot of query_slots], each a tile in the
// order of its threads' registers. Tiles start at a sequence's first query that counts.
struct QuerySums {
  float* data = nullptr;
  int tile_floats = 0;
  int slots = 0;

  [[nodiscard]] constexpr float* tile(int head, int slot) const {
    return data + (std::int64_t{head} * slots + slot) * tile_floats;
  }
};

struct OnePassParams : Params {
  static constexpr int kWarpgroups = 2;

  QuerySums sums{};
  std::uint32_t* tickets_drawn = nullptr;
  int items = 0;
  int blocks = 0;
  // A unit is a batch entry's KV head. The last units are interleaved, to end on short items.
  int first_tail_unit = 0;
  Divisor tail_units{};
  Divisor kv_heads{};
  // With several parts of the queries, each has its own batch entries of d_k and d_v.
  Divisor parts{};
};

struct TwoPassParams : Params {
  PairMaps query_pieces{};
  PairMaps key_pieces{};
  TileMarks marks{};
  int key_items = 0;  // they come first in the grid
  int query_items = 0;
};

// Each is compiled once for each head size.
template <int HeadDim>
void launch_one_pass(const OnePassParams& params, void* stream);

template <int HeadDim>
void launch_two_passes(const TwoPassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
