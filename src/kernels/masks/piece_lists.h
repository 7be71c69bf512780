// A block pattern as lists of pieces: for each row of blocks, its keys in order and without
// repeats.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/tiling.h"
#include "core/views.h"
#include "foveal/context.h"

namespace foveal::gpu::piece_lists {

inline constexpr int kPieceKeys = 16;
inline constexpr int kTilePieces = 4;
inline constexpr int kTileKeys = kTilePieces * kPieceKeys;
inline constexpr int kMaxListedKeys = (1 << 27) - 1;

// Up to 16 adjacent keys.
struct ListedPiece {
  std::uint32_t bits;

  static constexpr ListedPiece of(int first_key, int keys) {
    return {static_cast<std::uint32_t>(first_key) << 5 | keys};
  }

  [[nodiscard]] constexpr int first_key() const { return static_cast<int>(bits >> 5); }
  [[nodiscard]] constexpr int keys() const { return static_cast<int>(bits & 31); }
};

// Its last tile is filled up with empty pieces, which start at kMaxListedKeys.
struct alignas(16) PieceList {
  std::int64_t first_tile;
  int tiles;
};

// A bit for each key of a tile.
struct alignas(8) TileBits {
  std::uint32_t halves[2];
};

// A bit for each key of a piece.
struct alignas(4) PieceSight {
  std::uint16_t by_some;  // live query of the row of blocks, through its inner mask and its window
  std::uint16_t by_all;   // of the row's inner masks
};

struct PieceLists {
  PieceList* lists = nullptr;
  Strides strides{};  // `token` steps through rows of blocks; 0 along an axis that broadcasts
  ListedPiece* pieces = nullptr;
  TileBits* inner = nullptr;  // [tile, row of its blocks], if the pattern has inner masks
  int inner_rows = 0;
  PieceSight* sights = nullptr;         // beside `pieces`, if the pattern has inner masks
  std::int64_t sight_batch_stride = 0;  // for sequences that share lists but not lengths
};

// Whether ints can count the lists and their keys, and their inner masks stay in proportion.
bool can_list(const AttentionProblem& problem);

// Queues the kernels that write the lists into scratch memory. If `raster` has a volume, its tiles
// are the columns, and the keys are in tile order.
PieceLists list_pieces(const AttentionProblem& problem, const Tiling& raster,
                       const Context& context);

}  // namespace foveal::gpu::piece_lists
