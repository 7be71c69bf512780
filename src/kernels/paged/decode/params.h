// How a call is cut into work for blocks.
//
// A tile is a few neighbouring tokens of one request. A head set is the query heads of one KV head,
// or a part of them if they are many. A piece is a tile with one split of its keys. A block takes
// one piece and one head set, and reads the keys a stage at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kMostTileRows = 16 * kWarps;
inline constexpr int kMostListTokens = 8;  // in a tile: each has a bit beside a block's number
inline constexpr int kMostStageBytes = 32 * 1024;

// Once the GPU is full, the device cuts splits of at least this many stages.
inline constexpr int kSplitStages = 16;

constexpr int stage_keys(int row_bytes) {
  return std::min(kMostStageBytes / (2 * row_bytes), int{kListBlockKeys});
}

struct alignas(16) Piece {
  Request tile{};  // without rows in a piece that is not needed
  int request = 0;
  int split = 0;
  int splits = 1;
  int first_partial = 0;  // where the tile's split 0 leaves its result
};

struct Plan {
  int short_rows = 0;  // longer requests are another kernel's
  int tile_tokens = 1;
  Divisor tile_heads{};
  int group = 1;
  Divisor group_sets{};
  Divisor head_sets{};
  int stage_keys = 0;
  int most_stages = 0;  // that one token reads
  int wave_pieces = 1;  // that fill the GPU

  // Upper bounds, if the device cuts the pieces.
  int pieces = 0;
  int split_tiles = 0;
  int partials = 0;

  // Otherwise every tile has as many splits.
  Divisor request_tiles{};
  Divisor splits{};

  [[nodiscard]] constexpr int tile_rows() const { return tile_tokens * tile_heads.value(); }
};

// Of a row's split: its weights are exp2(logit - maximum), with logits in base 2.
struct alignas(8) Statistics {
  float maximum;
  float sum;
};

struct Params {
  PagedProblem problem{};
  Plan plan{};
  tile::LogitScale scale{};
  Divisor list_length{};
  bool scales_vary = false;  // from key to key

  // Null unless the device cuts the pieces. A split tile is named by its first piece.
  Piece* pieces = nullptr;
  Piece* split_tiles = nullptr;

  // [partial][head set][tile row]
  float* partial_rows = nullptr;
  Statistics* partial_statistics = nullptr;

  // A piece that the host has cut. It lacks the numbers that come from the request's length.
  [[nodiscard]] constexpr Piece regular_piece(int tile_idx, int split) const {
    const int request = tile_idx / plan.request_tiles;
    const int before = tile_idx % plan.request_tiles * plan.tile_tokens;
    const int request_tokens = problem.batch.request_tokens;
    return {.tile = {.rows = {request * request_tokens + before,
                              std::min(plan.tile_tokens, request_tokens - before)}},
            .request = request,
            .split = split,
            .splits = plan.splits.value(),
            .first_partial = tile_idx * plan.splits.value()};
  }
};

// A block's work. Its rows are the head set for each token in turn.
struct Share {
  Piece piece;
  int head_set;
  int kv_head;
  int first_head;
  int rows;

  constexpr Share(const Plan& plan, const Piece& its_piece, int its_head_set)
      : piece(its_piece), head_set(its_head_set), kv_head(head_set / plan.group_sets) {
    const int heads = plan.tile_heads.value();
    const int before = head_set % plan.group_sets * heads;
    first_head = kv_head * plan.group + before;
    // Only a tile of one token has a head set that is short.
    rows = piece.tile.rows.count * std::min(heads, plan.group - before);
  }

  [[nodiscard]] constexpr int token(const Plan& plan, int row) const {
    return piece.tile.rows.first + row / plan.tile_heads;
  }

  [[nodiscard]] constexpr int head(const Plan& plan, int row) const {
    return first_head + row % plan.tile_heads;
  }

  [[nodiscard]] constexpr int partial_row(const Plan& plan, int split, int row) const {
    return ((piece.first_partial + split) * plan.head_sets.value() + head_set) * plan.tile_rows() +
           row;
  }
};

struct KeyRange {
  int begin;
  int end;
};

// What the window leaves to the tile's token `index`.
constexpr KeyRange visible_keys(const PagedProblem& problem, const Request& tile, int index) {
  return {tile.key_start(index, problem.window_left), tile.key_end(index)};
}

}  // namespace foveal::gpu::paged::decode
