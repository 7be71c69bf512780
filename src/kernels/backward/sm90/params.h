// What the host hands to Hopper's backward kernels.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/common/row_terms.h"
#include "kernels/masks/tile_meetings.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kPieceTokens = 16;
inline constexpr int kTilePieces = kTileTokens / kPieceTokens;

// Wider heads leave registers for only one gradient, and take the two-pass kernel.
inline constexpr int kMostPairedHead = 128;

// These leave registers and shared memory to spare.
inline constexpr int kMostNarrowHead = 64;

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
  TileMeetings meetings{};
};

inline constexpr int kItemTiles = 2;  // of keys, in the one-pass kernel
inline constexpr int kItemKeys = kItemTiles * kTileTokens;

// Each of the one-pass kernel's warpgroups finds so many channels of d_q.
constexpr int sum_channels(int head_dim) { return round_up(head_dim / kItemTiles, 16); }

// d_q in fp32, in tiles that have the order of the one-pass kernel's registers.
struct QuerySums {
  float* data = nullptr;
  int tile_floats = 0;
  int slots = 0;  // of each line

  [[nodiscard]] constexpr float* tile(int line, int slot) const {
    return data + (std::int64_t{line} * slots + slot) * tile_floats;
  }
};

// A chain is all the items of a short sequence's KV head. One block takes them in turn, so it needs
// no atomics for d_q, and rounds that itself.
struct Chains {
  int most_keys = kItemKeys;  // negative if there are no chains
  int most_queries = 0;       // with more keys than one item has

  [[nodiscard]] constexpr bool take(int queries, int keys) const {
    return keys <= most_keys && (keys <= kItemKeys || queries <= most_queries);
  }
};

// How tickets map to a unit, which is a batch entry's KV head, and a slot of its keys.
struct ItemOrder {
  int lead_units = 0;  // if not 0, every unit's first slot comes before all the others
  Divisor slots{};     // the others of a unit
  // The last units are interleaved, to end on short items.
  int first_tail_unit = 0;
  Divisor tail_units{};
  // The tickets from here on repeat the earlier ones. Those take only the items that meet at least
  // `long_queries`, and these the rest, so that packed sequences too end on short items.
  int second_round = kMaxTokens;
  int long_queries = 0;
};

struct OnePassParams : Params {
  QuerySums sums{};        // a line for each head, and the slots of `query_slots`
  QuerySums chain_sums{};  // a line for each block
  Chains chains{};
  std::uint32_t* tickets_drawn = nullptr;
  int tickets = 0;
  int blocks = 0;
  int dealt_rounds = 1;  // of a ticket for each block; later tickets are drawn
  Divisor walk_heads{};  // of a group, that share one walk through a mask's meetings
  ItemOrder order{};
  Divisor kv_heads{};
  // With several parts of the queries, each has its own batch entries of d_k and d_v.
  Divisor parts{};
};

// Under a mask, for each [batch, head, tile of queries]: from its first row that is not idle to its
// last.
struct BusyRows {
  Span* spans = nullptr;
  int tiles = 0;

  [[nodiscard]] constexpr Span& of(int line, int tile_idx) const {
    return spans[std::int64_t{line} * tiles + tile_idx];
  }
};

struct TwoPassParams : Params {
  PairMaps query_pieces{};
  PairMaps key_pieces{};
  BusyRows busy{};
  Divisor block_tiles{};  // of keys, if blocks are padded and each has whole tiles
  bool pads_tiles = false;
  int key_items = 0;  // they come first in the grid
  int query_items = 0;
};

struct OneTileParams : Params {
  Divisor heads{};
};

void launch_one_tile(const OneTileParams& params, void* stream);

// Only the general instances know a softcap, ALiBi, dropout, or a mask. The two-pass kernel's plain
// ones also follow lists of whole tiles.
template <int HeadDim, bool General>
void launch_one_pass(const OnePassParams& params, void* stream);

template <int HeadDim, bool General>
void launch_two_passes(const TwoPassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
