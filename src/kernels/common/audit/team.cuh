// The warps that share an audit, and the rules that several kinds of call have in common.
//
// An audit holds a call's indices to what src/api asks of them on the CPU. It only reads them,
// stays in bounds whatever they hold, and needs no barrier, so any spare warps can run it.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "tile/warp.cuh"

namespace foveal::gpu::audit {

struct Team {
  int warp;
  int warps;

  // The same warp of each block.
  FOVEAL_DEVICE static Team across_blocks() { return {arch::block_index(), arch::block_count()}; }

  // Each index goes to one warp.
  template <class Function>
  FOVEAL_DEVICE void each_to_a_warp(std::int64_t count, const Function& function) const {
#pragma unroll 1
    for (std::int64_t index = warp; index < count; index += warps) function(index);
  }

  // Each index goes to one thread.
  template <class Function>
  FOVEAL_DEVICE void each_to_a_thread(int count, const Function& function) const {
#pragma unroll 1
    for (std::int64_t index = std::int64_t{warp} * tile::kWarpThreads + tile::lane_index();
         index < count; index += std::int64_t{warps} * tile::kWarpThreads) {
      function(static_cast<int>(index));
    }
  }

  // Whether any of this thread's indices in the range is bad. Its loads do not wait for each other.
  template <class IsBad>
  [[nodiscard]] FOVEAL_DEVICE bool finds(int begin, int end, const IsBad& is_bad) const {
    const unsigned step = static_cast<unsigned>(warps) * tile::kWarpThreads;
    bool found = false;
#pragma unroll 4
    for (unsigned index = begin + warp * tile::kWarpThreads + tile::lane_index();
         index < static_cast<unsigned>(end); index += step) {
      found |= is_bad(static_cast<int>(index));
    }
    return found;
  }
};

FOVEAL_DEVICE Team one_warp() { return {0, 1}; }

FOVEAL_DEVICE bool is_outside(std::int64_t value, std::int64_t most) {
  return value < 0 || value > most;
}

// Of the offsets that delimit `count` ranges, number `index`, which may be `count`.
FOVEAL_DEVICE bool is_bad_offset(const IndexVector& offsets, int index, int count, int most) {
  const std::int64_t next = offsets[index < count ? index + 1 : index];
  return is_outside(offsets[index], next) || next > most;
}

// Whether this thread finds two indices below `count` whose slots are the same and not negative,
// and that `clash`, given the lower one first. It takes a time of count^2.
template <class SlotOf, class Clash>
FOVEAL_DEVICE bool finds_repeat(const Team& team, int count, const SlotOf& slot_of,
                                const Clash& clash) {
  bool found = false;
  team.each_to_a_warp(count, [&](int own) {
    const std::int64_t slot = slot_of(own);
    found |= one_warp().finds(own + 1, count, [&](int other) {
      return slot_of(other) == slot && slot >= 0 && clash(own, other);
    });
  });
  return found;
}

FOVEAL_DEVICE bool finds_repeat(const Team& team, int count, const IndexVector& slots) {
  return finds_repeat(
      team, count, [&](int index) { return slots[index]; }, [](int, int) { return true; });
}

}  // namespace foveal::gpu::audit
