// How a call is cut into work for blocks.
//
// A tile is a few neighbouring tokens of one request. A head set is the query heads of one KV head,
// or a part of them if they are many. An item is a tile with one split of its keys. A block takes
// one item and one head set, and reads the keys a stage at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::decode::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kMostSharedBytes = 99 * 1024;
inline constexpr int kMostTileRows = 16 * kWarps;
inline constexpr int kMostListTokens = 8;  // in a tile: each has a bit beside a block's number
inline constexpr int kMostStageBytes = 32 * 1024;

// Once the GPU is full, the device cuts splits of at least this many stages.
inline constexpr int kSplitStages = 16;

constexpr int stage_keys(int row_bytes) {
  return std::min(kMostStageBytes / (2 * row_bytes), int{kListBlockKeys});
}

struct alignas(16) Item {
  Request tile{};  // without rows in an item that is not needed
  int request = 0;
  int split = 0;
  int splits = 1;
  int first_partial = 0;  // where the tile's split 0 leaves its result
  std::uint32_t split_share = share_of(1);

  // Of 2^31, rounded up.
  static constexpr std::uint32_t share_of(int splits) {
    return ceil_div<std::uint32_t>(1U << 31, splits);
  }

  // How many of `all` stages go to the splits before this one.
  [[nodiscard]] constexpr int stages_before(int split_idx, int all) const {
    const std::uint32_t share = std::min(split_idx * split_share, 1U << 31);
    return static_cast<int>(std::uint64_t{share} * static_cast<std::uint32_t>(all) >> 31);
  }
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
  int wave_items = 1;   // that fill the GPU

  // Upper bounds, if the device cuts the items.
  int items = 0;
  int split_tiles = 0;
  int partials = 0;

  // Otherwise every tile has as many splits.
  Divisor request_tiles{};
  Divisor splits{};
  std::uint32_t split_share = 0;

  [[nodiscard]] constexpr int tile_rows() const { return tile_tokens * tile_heads.value(); }
};

// Of a row's split: its weights are exp2(logit - maximum), with logits in base 2.
struct alignas(8) Statistics {
  float maximum;
  float sum;
};

struct Params {
  // It may stand for a dense call. Without a table, request i's keys are the slots of page i, and
  // without lengths it has them all. Rows of q and the outputs move on by a batch stride for each
  // request.
  PagedProblem problem{};
  Plan plan{};
  tile::LogitScale scale{};
  Divisor list_length{};
  int window_left = 0;
  int window_right = 0;
  bool scales_vary = false;  // from key to key
  audit::Log log{};
  audit::Fault length_fault = audit::Fault::seq_lens;

  // Null unless the device cuts the items. A split tile is named by its first item.
  Item* items = nullptr;
  Item* split_tiles = nullptr;

  // [partial][head set][tile row]
  float* partial_rows = nullptr;
  Statistics* partial_statistics = nullptr;

  // An item that the host has cut. It lacks the request's length: see `add_length`.
  [[nodiscard]] constexpr Item regular_item(int tile_idx, int split) const {
    const int request = tile_idx / plan.request_tiles;
    const int before = tile_idx % plan.request_tiles * plan.tile_tokens;
    const int request_tokens = problem.batch.request_tokens;
    return {.tile = {.rows = {request * request_tokens + before,
                              std::min(plan.tile_tokens, request_tokens - before)},
                     .first_position = before - request_tokens},
            .request = request,
            .split = split,
            .splits = plan.splits.value(),
            .first_partial = tile_idx * plan.splits.value(),
            .split_share = plan.split_share};
  }
};

// A block's work. Its rows are the head set for each token in turn.
struct Share {
  Item item;
  int head_set;
  int kv_head;
  int first_head;
  int rows;

  constexpr Share(const Plan& plan, const Item& its_item, int its_head_set)
      : item(its_item), head_set(its_head_set), kv_head(head_set / plan.group_sets) {
    const int heads = plan.tile_heads.value();
    const int before = head_set % plan.group_sets * heads;
    first_head = kv_head * plan.group + before;
    // Only a tile of one token has a head set that is short.
    rows = item.tile.rows.count * std::min(heads, plan.group - before);
  }

  constexpr void add_length(int keys) {
    item.tile.keys += keys;
    item.tile.first_position += keys;
  }

  [[nodiscard]] constexpr int token(const Plan& plan, int row) const {
    return item.tile.rows.first + row / plan.tile_heads;
  }

  [[nodiscard]] constexpr int head(const Plan& plan, int row) const {
    return first_head + row % plan.tile_heads;
  }

  [[nodiscard]] constexpr std::int64_t offset(const Plan& plan, const Strides& strides,
                                              int row) const {
    return strides.offset(item.request, token(plan, row), head(plan, row));
  }

  [[nodiscard]] constexpr int partial_row(const Plan& plan, int split, int row) const {
    return ((item.first_partial + split) * plan.head_sets.value() + head_set) * plan.tile_rows() +
           row;
  }
};

// Of the tile's token `index`. It is `Request::visible_keys`, in a third of the instructions.
constexpr Span visible_keys(const Params& params, const Request& tile, int index) {
  const int position = tile.first_position + index;
  const int end = std::min(std::max(position + params.window_right + 1, 0), int{tile.keys});
  return {std::min(std::max(std::max(position, -1) - params.window_left, 0), end), end};
}

// No row of the tile sees any other.
constexpr Span tile_keys(const Params& params, const Request& tile) {
  return {visible_keys(params, tile, 0).begin, visible_keys(params, tile, tile.rows.count - 1).end};
}

}  // namespace foveal::gpu::paged::decode::sm80
