// What a mask or a block pattern shows of each tile of keys to each tile of queries, for backward
// passes. An element mask gives a table. A pattern gives lists, whose size follows its blocks.
#pragma once

#include <cstdint>

#include "core/geometry.h"
#include "core/views.h"

namespace foveal::gpu {

inline constexpr int kMeetingTokens = 64;

constexpr Span span_of_tile(int tile_idx) {
  return {tile_idx * kMeetingTokens, (tile_idx + 1) * kMeetingTokens};
}

struct alignas(8) Meeting {
  static constexpr int kHidden = -2;
  static constexpr int kWhole = -1;  // only windows, lengths and the padding of blocks hide pairs

  int bits = kHidden;  // or an index of MeetingBits
  // In a list, the other side's tile. In a table, the tile of the bias, or -1 if that adds nothing.
  int tile = -1;
};

// Each token has a bit for each of the other side's.
struct alignas(16) MeetingBits {
  std::uint64_t of_query[kMeetingTokens];
  std::uint64_t of_key[kMeetingTokens];
  std::uint64_t seen_keys;
};

// The meetings of one tile, in the order of the other side's.
struct MeetingRun {
  const Meeting* first = nullptr;
  int stride = 0;
  int count = -1;  // in a table, where the index is the other side's tile

  [[nodiscard]] constexpr bool is_list() const { return count >= 0; }
  [[nodiscard]] constexpr const Meeting* at(int index) const {
    return first + std::int64_t{index} * stride;
  }
};

struct TileMeetings {
  Meeting* by_query = nullptr;  // null without a mask
  MeetingBits* bits = nullptr;
  // A unit is a batch entry's query head. Each count is 1 along an axis that broadcasts.
  int batches = 1;
  int heads = 1;
  int query_tiles = 1;
  int key_tiles = 1;  // a multiple of `column_tiles`
  // Every query has the same bits, which then know nothing of windows and lengths.
  bool same_for_queries = false;

  // Only with lists. A column is one or two tiles of keys, and each of its entries as many
  // meetings.
  int column_tiles = 1;
  TokenRange* rows = nullptr;     // [unit, tile of queries], in `by_query`
  TokenRange* columns = nullptr;  // [unit, column], in entries of `by_key`
  Meeting* by_key = nullptr;

  // Each tile is [chunk of 16 bytes, thread], as a warpgroup's accumulator whose rows are keys. It
  // has the inputs' type in 4 chunks, or fp32 in 8.
  void* bias = nullptr;
  int bias_chunks = 0;

  [[nodiscard]] constexpr bool present() const { return by_query != nullptr; }
  [[nodiscard]] constexpr bool has_lists() const { return rows != nullptr; }

  [[nodiscard]] constexpr int unit(int batch, int head) const {
    return (batches > 1 ? batch * heads : 0) + (heads > 1 ? head : 0);
  }

  [[nodiscard]] constexpr MeetingRun of_queries(int unit_idx, int tile_idx) const {
    const int row = unit_idx * query_tiles + (same_for_queries ? 0 : tile_idx);
    if (!has_lists()) return {by_query + row * key_tiles, 1};
    return {by_query + rows[row].first, 1, rows[row].count};
  }

  [[nodiscard]] constexpr TokenRange& column_of(int unit_idx, int key_tile) const {
    return columns[(std::int64_t{unit_idx} * key_tiles + key_tile) >> (column_tiles - 1)];
  }

  // `tile_idx` is a column's first. Each meeting is followed by that of the column's other tile.
  [[nodiscard]] constexpr MeetingRun of_keys(int unit_idx, int tile_idx) const {
    if (!has_lists()) {
      return {by_query + (unit_idx * query_tiles * key_tiles + tile_idx),
              same_for_queries ? 0 : key_tiles};
    }
    const TokenRange list = column_of(unit_idx, tile_idx);
    return {by_key + list.first * column_tiles, column_tiles, list.count};
  }

  // The `bits` of one meeting.
  [[nodiscard]] constexpr int find(int unit_idx, int query_tile, int key_tile) const {
    const MeetingRun run = of_queries(unit_idx, query_tile);
    if (!run.is_list()) return run.first[key_tile].bits;
    for (int low = 0, high = run.count; low < high;) {
      const int middle = (low + high) >> 1;
      const Meeting meeting = run.first[middle];
      if (meeting.tile == key_tile) return meeting.bits;
      if (meeting.tile < key_tile) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return Meeting::kHidden;
  }
};

}  // namespace foveal::gpu
