// How a block-sparse call is cut into tiles of rows, and those into work items.
//
// A tile is the 64 rows that one warpgroup computes, and an item is three neighbouring tiles of one
// KV head. A tile has 1, 2 or 4 parts, and walks the union of their lists. A part lies in one row
// of blocks; its row r is token r / packed_heads and head r % packed_heads.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/tiling.h"
#include "core/views.h"

namespace foveal::gpu::block_sparse {

inline constexpr int kItemTiles = 3;
inline constexpr int kTileRows = 64;
inline constexpr int kTileWarps = 4;
inline constexpr int kItemWarps = kItemTiles * kTileWarps;
inline constexpr int kMaxGroups = 8;

// Rows of blocks that are cut alike: a raster's tiles of one shape, or else all of them.
struct RowGroup {
  int block_rows = 0;
  int row_tokens = 0;
  // In a raster, the rows form a box.
  int first_row = 0;
  Divisor height{};
  Divisor width{};

  int first_tile = std::numeric_limits<int>::max();
  int tile_parts = 1;
  int part_tokens = 0;
  Divisor row_parts{};  // in a row of blocks, for one KV head
};

struct RowPart {
  int warps = 0;
  int block_row = 0;
  int first_head = 0;
  int first_slot = 0;  // within `box`
  int tokens = 0;      // none past a group's last part
  TileBox box{};       // of the whole row of blocks

  // Positions have a meaning only outside a raster.
  [[nodiscard]] constexpr int first_token() const { return box.first_token + first_slot; }
};

// Token t of a sequence sees the keys from window.begin + t up to window.end + t, if it is live.
struct Sight {
  Span window{};
  int live_tokens = 0;
  int keys = 0;
};

struct Layout {
  AttentionProblem problem{};
  // Of a video in raster order; its volume is 0 otherwise. K and V are then in tile order.
  Tiling raster{};
  Divisor packed_heads{};
  Divisor head_groups{};  // of one KV head
  Divisor head_items{};   // of one KV head
  int parted_items = 0;   // the first of those, which have tiles of several parts
  Divisor kv_heads{};
  int group_count = 0;
  std::array<RowGroup, kMaxGroups> groups{};  // by falling number of parts

  [[nodiscard]] constexpr int raster_row(int time, int height, int width) const {
    return (time * raster.height.tiles.value() + height) * raster.width.tiles.value() + width;
  }

  // The part that one of an item's warps works on.
  [[nodiscard]] constexpr RowPart part(int kv_head, int item, int warp) const {
    const BlockPattern& blocks = problem.blocks;
    const int tile_idx = item * kItemTiles + warp / kTileWarps;
    int group_idx = 0;
    for (int later = 1; later < kMaxGroups; ++later) {
      if (tile_idx >= groups[later].first_tile) group_idx = later;
    }
    const RowGroup& group = groups[group_idx];
    const int part_idx = (tile_idx - group.first_tile) * group.tile_parts +
                         warp % kTileWarps * group.tile_parts / kTileWarps;
    const int row_idx = part_idx / group.row_parts;
    RowPart result{.warps = kTileWarps >> (group.tile_parts / 2)};
    if (row_idx >= group.block_rows) return result;
    const int in_row = part_idx % group.row_parts;
    result.first_head =
        (kv_head * head_groups.value() + in_row % head_groups) * packed_heads.value();
    result.first_slot = in_row / head_groups * group.part_tokens;
    if (raster.volume > 0) {
      const int line = row_idx / group.width;
      result.block_row = group.first_row + raster_row(line / group.height, line % group.height,
                                                      row_idx % group.width);
      result.box = raster.box(result.block_row);
    } else {
      result.block_row = row_idx;
      const int first = result.block_row * blocks.block_rows;
      result.box = {.first_token = first,
                    .size = std::min(blocks.block_rows, problem.q_tokens - first)};
    }
    result.tokens = std::clamp(result.box.size - result.first_slot, 0, group.part_tokens);
    return result;
  }

  [[nodiscard]] constexpr int token(const RowPart& of, int index) const {
    return raster.volume > 0 ? of.box.token(of.first_slot + index) : of.first_token() + index;
  }

  [[nodiscard]] constexpr TokenRange keys_of(int column, int keys) const {
    if (raster.volume == 0) return problem.blocks.keys_of(column, keys);
    const TileBox box = raster.box(column);
    return {box.tokens_before, box.size};
  }

  [[nodiscard]] constexpr Sight sight(int batch) const {
    const Sequence sequence = problem.sequence(batch);
    return {
        .window =
            window_at(problem.options, sequence.q_offset).clamped(-kMaxTokens, sequence.keys.count),
        .live_tokens = sequence.live_queries,
        .keys = sequence.keys.count};
  }
};

// The divisor of the group that needs the fewest tiles. Heads can share a part only if they share
// their lists.
int choose_packed_heads(const AttentionProblem& problem);

// Whether an int can count the parts.
bool has_layout(const AttentionProblem& problem, int packed_heads);
Layout make_layout(const AttentionProblem& problem, int packed_heads, const Tiling& raster,
                   int num_sms);

// The share of the columns that a tile is expected to choose, if its rows choose independently.
double tile_density(const Layout& layout, const RowGroup& group);

}  // namespace foveal::gpu::block_sparse
