// Numbers the tiles of a batch's sequences without reading every offset.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/views.h"

namespace foveal {

// The last of `count` things that starts at or before `place`, if their starts rise; or else 0.
template <class Place, class StartOf>
constexpr int last_start_by(Place place, int count, const StartOf& start_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) >> 1;
    (start_of(middle) <= place ? low : high) = middle;
  }
  return low;
}

// Each earlier sequence may end in a part of a tile. That leaves a few slots unused, but needs no
// sums. `tile_tokens` is an int or a Divisor.
constexpr int first_packed_slot(int sequence, int first_token, const auto& tile_tokens) {
  return first_token / tile_tokens + sequence;
}

struct TilePlace {
  int sequence = 0;
  int tile_idx = 0;  // it may lie outside the sequence
};

constexpr TilePlace find_packed_tile(const IndexVector& offsets, int sequences, int tokens,
                                     auto tile_tokens, int slot) {
  const auto first_slot = [&](int sequence) {
    return first_packed_slot(sequence, offsets.clamped(sequence, 0, tokens), tile_tokens);
  };
  const int sequence = last_start_by(slot, sequences, first_slot);
  return {sequence, slot - first_slot(sequence)};
}

// The slots of a batch, packed or not. Whatever the offsets hold, a sequence's tiles have slots.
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
    return first_packed_slot(sequence, offsets_.clamped(sequence, 0, tokens_), tile_tokens_);
  }

  // The tile is never negative.
  [[nodiscard]] constexpr TilePlace locate(int entry, int slot) const {
    if (!offsets_.present()) return {entry, slot};
    const auto [sequence, tile_idx] =
        find_packed_tile(offsets_, sequences_, tokens_, tile_tokens_, slot);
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

}  // namespace foveal
