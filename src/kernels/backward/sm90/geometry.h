// A sequence's two sides, and the rows of their tiles.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/tile_slots.h"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kTileTokens = kMeetingTokens;

// A sequence's queries, or its keys.
struct Side {
  int batch = 0;  // the tensors' batch entry
  int first_token = 0;
  int tokens = 0;
  Span counted{};  // those that meet any of the other side; the rest may hold NaN
  Band band{};     // towards the other side
  int offset = 0;  // for ALiBi, it puts a position among the other side's
};

struct Sides {
  Side queries;
  Side keys;

  static constexpr Sides of(const AttentionProblem& problem, int sequence_idx) {
    const Sequence sequence = problem.sequence(sequence_idx);
    const Span queries{0, sequence.live_queries};
    const Span keys{0, sequence.keys.count};
    const Band band = band_of(problem, sequence);
    const int offset = problem.options.alibi.present() ? static_cast<int>(sequence.q_offset) : 0;
    return {{sequence.q_batch, sequence.rows.first, queries.end,
             band.reversed().reach(keys).within(queries), band, offset},
            {sequence.kv_batch, sequence.keys.first, keys.end, band.reach(queries).within(keys),
             band.reversed(), -offset}};
  }
};

// The 64 rows of a warpgroup's accumulators. TMA can leave out only a box's first rows,
// so the rows that count come last, and those before them stand for the tile's other positions.
struct OwnRows {
  Span owned{};    // they all get a gradient
  Span counted{};  // the others get zeros

  [[nodiscard]] constexpr bool counts(int row) const { return row >= kTileTokens - counted.size(); }

  // At least owned.end for a row that stands for nothing.
  [[nodiscard]] constexpr int position(int row) const {
    if (counts(row)) return counted.end - kTileTokens + row;
    const int before = owned.begin + row;
    return before < counted.begin ? before : before + counted.size();
  }
};

// What a warpgroup knows of its rows.
struct OwnTile {
  OwnRows rows;
  Band band;
  std::uint64_t seen;  // in one pass, a bit for each row that may meet a query
  int offset;          // its side's
};

}  // namespace foveal::gpu::backward::sm90
