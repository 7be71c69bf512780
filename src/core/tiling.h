// How a video's tokens fall into tiles. Tiles are numbered with width fastest.
#pragma once

#include "core/arithmetic.h"
#include "core/views.h"

namespace foveal {

// One axis of a grid. Its last tile is clipped.
struct TiledAxis {
  int length = 1;
  int tile = 1;
  Divisor tiles{};

  constexpr TiledAxis() = default;
  constexpr TiledAxis(int tokens, int tile_tokens)
      : length(tokens), tile(tile_tokens), tiles(ceil_div(tokens, tile_tokens)) {}

  [[nodiscard]] constexpr TokenRange range(int index) const {
    const int first = index * tile;
    return {first, tile < length - first ? tile : length - first};
  }
};

// One tile's real tokens, as a box in the tensor's token axis.
struct TileBox {
  int first_token = 0;
  int size = 0;
  int height = 1;
  int width = 1;
  int frame_stride = 0;
  int row_stride = 0;
  int tokens_before = 0;  // in tile order; a padded layout counts its padding

  // Slots count in raster order within the box.
  [[nodiscard]] constexpr int token(int slot) const {
    const int line = slot / width;
    return first_token + line / height * frame_stride + line % height * row_stride + slot % width;
  }
};

// The tensor is in raster order, or else in tiles padded to `volume`, with the real tokens first.
struct Tiling {
  int volume = 0;
  int count = 0;
  IndexVector sizes{};  // present for padded tiles
  TiledAxis time{};
  TiledAxis height{};
  TiledAxis width{};

  [[nodiscard]] constexpr bool is_raster() const { return !sizes.present(); }

  [[nodiscard]] constexpr TileBox box(int tile_idx) const {
    if (!is_raster()) {
      return {.first_token = tile_idx * volume,
              .size = sizes.clamped(tile_idx, 0, volume),
              .width = volume,
              .tokens_before = tile_idx * volume};
    }
    const int line = tile_idx / width.tiles;
    const TokenRange frames = time.range(line / height.tiles);
    const TokenRange rows = height.range(line % height.tiles);
    const TokenRange columns = width.range(tile_idx % width.tiles);
    const int frame_tokens = height.length * width.length;
    const int before_frames = frames.first * frame_tokens;
    const int before_rows = rows.first * width.length;
    return {
        .first_token = before_frames + before_rows + columns.first,
        .size = frames.count * rows.count * columns.count,
        .height = rows.count,
        .width = columns.count,
        .frame_stride = frame_tokens,
        .row_stride = width.length,
        .tokens_before = before_frames + frames.count * (before_rows + rows.count * columns.first)};
  }
};

}  // namespace foveal
