// FP8 values in shared memory, in groups of 16 keys as kernels/fp8/transpose.h lays them out.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "tile/shared_tile.cuh"

namespace foveal::tile {

template <class T, int Keys, int Channels>
struct alignas(kPanelBytes) GroupedTile {
  static constexpr int kGroups = Keys / kChunkBytes;
  static constexpr int kGroupBytes = Channels * kChunkBytes;

  arch::Bytes16 groups[kGroups][Channels];

  // The descriptor of the 32 keys from 32 * step.
  [[nodiscard]] FOVEAL_DEVICE std::uint64_t row_step(int step) const {
    constexpr int kMatrixBytes = 8 * kChunkBytes;
    return unswizzled_descriptor(this, kGroupBytes, kMatrixBytes, 2 * step * kGroupBytes);
  }
};

// The right operand of P V.
template <class T, int Keys, int Channels>
using ValueTile = std::conditional_t<sizeof(T) == 1, GroupedTile<T, Keys, Channels>,
                                     SharedTile<T, Keys, Channels>>;

}  // namespace foveal::tile
