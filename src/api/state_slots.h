// What the operations that keep a state for each sequence ask of their offsets and slots.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "api/argument.h"
#include "api/index_values.h"
#include "core/fail.h"

namespace foveal::api {

// How many sequences cu_seqlens delimits.
inline int packed_sequences(const Argument& offsets) {
  offsets.require_rank(1, "[N + 1] offsets");
  if (offsets.empty()) {
    fail(ErrorKind::value, "cu_seqlens is empty, but must hold N + 1 offsets for N sequences");
  }
  return offsets.count(0, "offsets") - 1;
}

// Negative for padding.
inline std::int64_t checked_state_slot(const HostIndices& state_slots, int sequence, int slots) {
  if (state_slots[sequence] >= slots) {
    fail(ErrorKind::value, "state_slots[", sequence, "] is ", state_slots[sequence],
         ", but must be below ", slots, ", the number of slots, or negative for padding");
  }
  return state_slots[sequence];
}

// Which sequence writes each slot of a pool.
class SlotWriters {
 public:
  explicit SlotWriters(const char* source) : source_(source) {}

  void add(std::int64_t slot, int sequence) {
    require_no_other(slot, sequence);
    writers_.emplace(slot, sequence);
  }

  void require_no_other(std::int64_t slot, int sequence) const {
    const auto found = writers_.find(slot);
    if (found == writers_.end() || found->second == sequence) return;
    fail(ErrorKind::value, source_, " has sequence ", found->second, " write slot ", slot,
         ", which sequence ", sequence, " uses too, but a slot that is written must belong to one");
  }

 private:
  const char* source_;
  std::unordered_map<std::int64_t, int> writers_;
};

}  // namespace foveal::api
