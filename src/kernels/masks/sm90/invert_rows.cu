// From the rows' lists to the columns', in three kernels: each column takes room, the rows fill it
// in any order, and a block sorts it.
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "kernels/masks/sm90/meeting_kernels.h"
#include "kernels/masks/sm90/tile_set.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kThreads = 64;

struct InvertParams {
  TileMeetings meetings;
  ListRoom room;
  Divisor query_tiles;
  int columns;
};

FOVEAL_KERNEL(kThreads, 1) void place_columns_kernel(const InvertParams params) {
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  const int index = arch::block_index() * kThreads + arch::thread_index();
  const int own = index < params.columns ? params.meetings.columns[index].count : 0;
  const int through = tile::running_sum(own);
  constexpr int kLast = tile::kWarpThreads - 1;
  std::uint32_t first = 0;
  if (tile::lane_index() == kLast) first = arch::atomic_add(&params.room.taken->by_key, through);
  const int start = static_cast<int>(arch::shuffle(first, kLast)) + through - own;
  if (index < params.columns) params.meetings.columns[index] = {start, 0};
}

// A block for each row.
FOVEAL_KERNEL(kThreads, 1) void fill_columns_kernel(const InvertParams params) {
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  const TileMeetings& meetings = params.meetings;
  const TokenRange row = meetings.rows[arch::block_index()];
  const int unit = arch::block_index() / params.query_tiles;
  for (int i = row.first + arch::thread_index(); i < row.first + row.count; i += kThreads) {
    const Meeting meeting = meetings.by_query[i];
    if (meeting.bits == Meeting::kHidden) continue;
    const int first = meetings.column_of(unit, meeting.tile).first;
    params.room.unsorted[first + add_to_column(meetings, unit, meeting.tile)] = {
        i, arch::block_index() % params.query_tiles};
  }
}

// A block for each column. Meetings with one tile of queries become one entry.
FOVEAL_KERNEL(kThreads, 1) void sort_columns_kernel(const InvertParams params) {
  const TileMeetings& meetings = params.meetings;
  const TileSet tiles{&arch::shared_storage<TileSet::Word>(),
                      TileSet::words_for(meetings.query_tiles)};
  arch::allow_next_kernel();
  tiles.clear(kThreads);
  arch::wait_for_previous_kernel();
  const TokenRange column = meetings.columns[arch::block_index()];
  const UnsortedMeeting* const unsorted = params.room.unsorted + column.first;
  Meeting* const sorted = meetings.by_key + column.first * meetings.column_tiles;
  const auto for_each = [&](const auto& body) {
    arch::sync_block();
    for (int i = arch::thread_index(); i < column.count; i += kThreads) body(unsorted[i]);
  };
  const auto entry_of = [&](UnsortedMeeting each) {
    return sorted + tiles.rank(each.query_tile) * meetings.column_tiles;
  };

  for_each([&](UnsortedMeeting each) { tiles.add(each.query_tile); });
  arch::sync_block();
  if (tile::warp_index() == 0) {
    const int entries = tiles.count();
    if (tile::lane_index() == 0) meetings.columns[arch::block_index()].count = entries;
  }
  if (meetings.column_tiles > 1) {
    for_each([&](UnsortedMeeting each) {
      entry_of(each)[0] = entry_of(each)[1] = {Meeting::kHidden, each.query_tile};
    });
  }
  for_each([&](UnsortedMeeting each) {
    const Meeting meeting = meetings.by_query[each.index];
    entry_of(each)[meeting.tile & (meetings.column_tiles - 1)] = {meeting.bits, each.query_tile};
  });
}

}  // namespace

void invert_rows(const TileMeetings& meetings, const ListRoom& room, void* stream) {
  const int units = meetings.batches * meetings.heads;
  const InvertParams params{meetings, room, Divisor(meetings.query_tiles),
                            units * (meetings.key_tiles / meetings.column_tiles)};
  const int set_bytes = TileSet::words_for(meetings.query_tiles) * int{sizeof(TileSet::Word)};
  arch::launch<place_columns_kernel>({ceil_div(params.columns, kThreads), kThreads, 0, true},
                                     stream, params);
  arch::launch<fill_columns_kernel>({units * meetings.query_tiles, kThreads, 0, true}, stream,
                                    params);
  arch::launch<sort_columns_kernel>({params.columns, kThreads, set_bytes, true}, stream, params);
}

}  // namespace foveal::gpu
