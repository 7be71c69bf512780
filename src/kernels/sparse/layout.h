// How a block-sparse call is cut into tiles of rows, and those into work items.
//
// A tile is what one warpgroup computes: up to 64 rows of one row of blocks. Its row r is token
// r / packed_heads and head r % packed_heads. An item is three neighbouring tiles of one KV head.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/tiling.h"
#include "core/views.h"

namespace foveal::gpu::sparse {

inline constexpr int kItemTiles = 3;
inline constexpr int kTileRows = 64;

struct RowTile {
  int block_row = 0;
  int first_head = 0;
  int first_slot = 0;  // within `box`
  int tokens = 0;      // none past the last tile
  TileBox box{};       // of the whole row of blocks

  // Positions have a meaning only outside a raster.
  [[nodiscard]] constexpr int first_token() const { return box.first_token + first_slot; }
};

// Token t of a sequence sees the keys from begin + t up to end + t, if it is live.
struct Sight {
  int begin = 0;
  int end = 0;
  int live_tokens = 0;
  int keys = 0;
};

struct Layout {
  AttentionProblem problem{};
  // Of a video in raster order; its volume is 0 otherwise. K and V are then in tile order.
  Tiling raster{};
  int tile_tokens = 0;
  Divisor packed_heads{};
  Divisor head_groups{};  // of one KV head
  Divisor row_tiles{};    // in a row of blocks, for one KV head
  Divisor head_items{};   // of one KV head
  Divisor kv_heads{};

  [[nodiscard]] constexpr RowTile tile(int kv_head, int tile_idx) const {
    const BlockPattern& blocks = problem.blocks;
    RowTile result{.block_row = tile_idx / row_tiles};
    if (result.block_row >= blocks.rows) return {};
    const int in_row = tile_idx % row_tiles;
    result.first_head =
        (kv_head * head_groups.value() + in_row % head_groups) * packed_heads.value();
    result.first_slot = in_row / head_groups * tile_tokens;
    if (raster.volume > 0) {
      result.box = raster.box(result.block_row);
    } else {
      const int first = result.block_row * blocks.block_rows;
      result.box = {.first_token = first,
                    .size = std::min(blocks.block_rows, problem.q_tokens - first)};
    }
    result.tokens = std::clamp(result.box.size - result.first_slot, 0, tile_tokens);
    return result;
  }

  [[nodiscard]] constexpr int token(const RowTile& of, int index) const {
    return raster.volume > 0 ? of.box.token(of.first_slot + index) : of.first_token() + index;
  }

  [[nodiscard]] constexpr TokenRange keys_of(int column, int keys) const {
    if (raster.volume == 0) return problem.blocks.keys_of(column, keys);
    const TileBox box = raster.box(column);
    return {box.tokens_before, box.size};
  }

  [[nodiscard]] constexpr Sight sight(int batch) const {
    const Sequence sequence = problem.sequence(batch);
    // An edge far outside the keys acts like one just outside, which fits an int.
    const auto near_keys = [&](std::int64_t key) {
      return static_cast<int>(std::clamp<std::int64_t>(key, -kMaxTokens, sequence.keys.count));
    };
    return {.begin = near_keys(sequence.q_offset - problem.window_left),
            .end = near_keys(sequence.q_offset + problem.window_right + 1),
            .live_tokens = sequence.live_queries,
            .keys = sequence.keys.count};
  }
};

}  // namespace foveal::gpu::sparse
