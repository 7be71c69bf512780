// Which queries meet which keys, and how sequences are cut into tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/views.h"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kTileTokens = 64;

constexpr Span span_of_tile(int tile_idx) {
  return {tile_idx * kTileTokens, (tile_idx + 1) * kTileTokens};
}

// A sequence's queries, or its keys.
struct Side {
  int batch = 0;  // the tensors' batch entry
  int first_token = 0;
  int tokens = 0;
  Span counted{};  // those that meet any of the other side; the rest may hold NaN
  Band band{};     // towards the other side
};

struct Sides {
  Side queries;
  Side keys;

  static constexpr Sides of(const AttentionProblem& problem, int sequence_idx) {
    const Sequence sequence = problem.sequence(sequence_idx);
    const Span queries{0, sequence.live_queries};
    const Span keys{0, sequence.keys.count};
    // An edge far outside the keys acts like one just outside, which fits an int.
    const auto near = [&](std::int64_t edge) {
      return static_cast<int>(std::clamp<std::int64_t>(edge, -queries.end, keys.end));
    };
    const Band band{near(sequence.q_offset - problem.options.window_left),
                    near(sequence.q_offset + problem.options.window_right)};
    return {{sequence.q_batch, sequence.rows.first, queries.end,
             band.reversed().reach(keys).within(queries), band},
            {sequence.kv_batch, sequence.keys.first, keys.end, band.reach(queries).within(keys),
             band.reversed()}};
  }
};

struct TilePlace {
  int sequence = 0;
  int tile_idx = 0;  // it may lie past the sequence's end
};

// Numbers the tiles of all sequences without reading every offset: a packed sequence's slots start
// at its first token's tile plus its own number. Whatever the offsets hold, its tiles have slots.
class TileSlots {
 public:
  constexpr TileSlots() = default;

  constexpr TileSlots(const IndexVector& offsets, int sequences, int tokens, int tile_tokens)
      : offsets_(offsets),
        sequences_(sequences),
        tokens_(tokens),
        tile_tokens_(tile_tokens),
        entry_slots_(offsets.present() ? tokens / tile_tokens + sequences
                                       : ceil_div(tokens, tile_tokens)) {}

  // The tensors' batch entries, and the slots of each.
  [[nodiscard]] constexpr int entries() const { return offsets_.present() ? 1 : sequences_; }
  [[nodiscard]] constexpr const Divisor& entry_slots() const { return entry_slots_; }

  [[nodiscard]] constexpr std::int64_t count() const {
    return std::int64_t{entries()} * entry_slots_.value();
  }

  [[nodiscard]] constexpr int first_slot(int sequence) const {
    if (!offsets_.present()) return sequence * entry_slots_.value();
    return offsets_.clamped(sequence, 0, tokens_) / tile_tokens_ + sequence;
  }

  [[nodiscard]] constexpr TilePlace locate(int entry, int slot) const {
    if (!offsets_.present()) return {entry, slot};
    int sequence = 0;
    for (int later = sequences_; later - sequence > 1;) {
      const int middle = sequence + (later - sequence) / 2;
      (first_slot(middle) <= slot ? sequence : later) = middle;
    }
    const int tile_idx = slot - first_slot(sequence);
    const int past_end = ceil_div(tokens_, tile_tokens_.value());
    return {sequence, tile_idx < 0 ? past_end : std::min(tile_idx, past_end)};
  }

 private:
  IndexVector offsets_{};
  int sequences_ = 0;
  int tokens_ = 0;
  Divisor tile_tokens_{};
  Divisor entry_slots_{};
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

}  // namespace foveal::gpu::backward::sm90
