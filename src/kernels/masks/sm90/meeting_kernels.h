// The kernels behind `find_meetings`. Each may overlap the one ahead of it.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu {

// With more tiles on a side, a bit for each would not fit in shared memory.
inline constexpr int kMostListedTiles = 1 << 17;

// How much of each pool is taken. The lists' kernels find these and the columns zeroed.
struct alignas(16) MeetingPools {
  std::uint32_t by_query;
  std::uint32_t bits;
  std::uint32_t by_key;
};

struct UnsortedMeeting {
  int index;  // in `by_query`
  int query_tile;
};

struct ListRoom {
  MeetingPools* taken;
  int meetings;               // that each pool can hold
  UnsortedMeeting* unsorted;  // in the columns' ranges
};

void tabulate_mask(const AttentionProblem& problem, const TileMeetings& meetings, void* stream);

// Writes the rows, and counts the meetings of each column.
void list_rows(const AttentionProblem& problem, const TileMeetings& meetings, const ListRoom& room,
               void* stream);

void invert_rows(const TileMeetings& meetings, const ListRoom& room, void* stream);

}  // namespace foveal::gpu
