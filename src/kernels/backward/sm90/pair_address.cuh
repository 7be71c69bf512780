// Products with a TilePair, whose address is in a uniform register.
//
// From an ordinary pointer, ptxas builds each descriptor in vector registers and moves it over,
// which takes longer than a product 64 wide runs.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

// The address of a tile::SharedTile with this many rows.
template <int Rows = kTileTokens>
class TileAddress {
 public:
  // The whole warp calls it.
  template <class T, int Columns>
  FOVEAL_DEVICE explicit TileAddress(const tile::SharedTile<T, Rows, Columns>& first,
                                     int offset_bytes = 0)
      : start_(tile::uniform(static_cast<int>(first.column_step(0)) + offset_bytes / kUnitBytes)) {}

  [[nodiscard]] FOVEAL_DEVICE TileAddress after(int bytes) const {
    TileAddress later = *this;
    later.start_ += bytes / kUnitBytes;
    return later;
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint64_t column_step(int step,
                                                        int panel_steps = tile::kPanelBytes /
                                                                          32) const {
    return descriptor(step / panel_steps * kPanelStrideBytes + step % panel_steps * 32, 0);
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint64_t row_step(int step) const {
    return descriptor(step * 16 * tile::kPanelBytes, kPanelStrideBytes);
  }

 private:
  static constexpr int kUnitBytes = 16;
  static constexpr int kPanelStrideBytes = Rows * tile::kPanelBytes;

  [[nodiscard]] FOVEAL_DEVICE std::uint64_t descriptor(int offset_bytes, int leading_bytes) const {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint64_t kRowGroupStride =
        std::uint64_t{tile::kSwizzleRows * tile::kPanelBytes / kUnitBytes} << 32;
    return kSwizzle128 | kRowGroupStride |
           (start_ + (offset_bytes / kUnitBytes + (leading_bytes / kUnitBytes << 16)));
  }

  std::uint32_t start_;
};

// Zero, from a ring's slot. An address that adds it is worked out again at each step. Otherwise
// ptxas may keep all of its descriptors in registers, and spill them.
FOVEAL_DEVICE int varying_zero(int slot) { return slot & ~0xFF; }

struct PairAddress {
  TileAddress<> scored;
  TileAddress<> valued;

  template <class Pair>
  FOVEAL_DEVICE explicit PairAddress(const Pair& pair, int offset_bytes = 0)
      : scored(pair.scored, offset_bytes), valued(scored.after(sizeof(pair.scored))) {}
};

// Each of these fences and commits. result = left * right^T, over `Channels` columns.
template <class T, int Channels, int LeftPanelChannels = tile::kPanelBytes / sizeof(T)>
FOVEAL_DEVICE void start_product(tile::Accumulator<kTileTokens>& result, TileAddress<> left,
                                 TileAddress<> right) {
  arch::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Channels / 16; ++step) {
    arch::wgmma<T, kTileTokens, arch::Major::k, arch::Major::k>(
        result.values, left.column_step(step, LeftPanelChannels / 16), right.column_step(step),
        step > 0);
  }
  arch::wgmma_commit();
}

template <class T, int Channels>
FOVEAL_DEVICE void start_product(tile::Accumulator<kTileTokens>& result,
                                 const tile::Operand<T, Channels>& left, TileAddress<> right) {
  arch::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Channels / 16; ++step) {
    arch::wgmma<T, kTileTokens, arch::Major::k>(result.values, left.steps[step],
                                                right.column_step(step), step > 0);
  }
  arch::wgmma_commit();
}

// sums += left * right. The caller fences and commits.
template <class T, int Channels>
FOVEAL_DEVICE void add_product(tile::Accumulator<Channels>& sums,
                               const tile::Operand<T, kTileTokens>& left, TileAddress<> right) {
#pragma unroll
  for (int step = 0; step < kTilePieces; ++step) {
    arch::wgmma<T, Channels, arch::Major::mn>(sums.values, left.steps[step], right.row_step(step),
                                              true);
  }
}

}  // namespace foveal::gpu::backward::sm90
