// Joins the splits of a row, in a fixed order. A thread has four channels. With many splits a few
// lanes share them, so that one trip to L2 brings them all.
#pragma once

#include "arch/sm80/thread.cuh"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {

inline constexpr int kQuadChannels = 4;

struct Quad {
  tile::Statistics statistics;
  tile::Vector<float, kQuadChannels> values{};
};

// The lanes of a warp: 2^shift groups, which share the splits of the same few quads.
struct SplitLanes {
  static constexpr int kSplitsAtOnce = 8;

  int shift = 0;

  // As many as there are splits for, while `has_room(shift)`.
  template <class HasRoom>
  static SplitLanes for_splits(int splits, const HasRoom& has_room) {
    constexpr int kMostShift = 4;  // the lanes of one split still read a whole sector
    int shift = 0;
    while (shift < kMostShift && kSplitsAtOnce << shift < splits && has_room(shift + 1)) ++shift;
    return {shift};
  }

  [[nodiscard]] constexpr int warp_quads() const { return tile::kWarpThreads >> shift; }

  [[nodiscard]] FOVEAL_DEVICE int quad_in_warp() const {
    return tile::lane_index() & (warp_quads() - 1);
  }

  [[nodiscard]] FOVEAL_DEVICE int first_split() const {
    return (tile::lane_index() << shift) / tile::kWarpThreads;
  }

  // `next()` loads this lane's next split: its first, and then every 2^shift-th. This goes through
  // its instructions even if there are no splits.
  template <tile::LogBase Base, int AtOnce = kSplitsAtOnce, class Next>
  FOVEAL_DEVICE Quad join_splits(int splits, const Next& next) const {
    int count = (splits - first_split() + (1 << shift) - 1) >> shift;
    Quad total;
#pragma unroll 1
    do {
      Quad parts[AtOnce + 1];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i)
        if (i < count) parts[i] = next();
      parts[AtOnce] = total;
      total = join<Base>(parts);
      count -= AtOnce;
    } while (count > 0);
#pragma unroll 1
    for (int distance = warp_quads(); distance < tile::kWarpThreads; distance *= 2)
      total = join<Base, 2>({total, from_lane(total, distance)});
    return total;
  }

 private:
  template <tile::LogBase Base, int Count>
  FOVEAL_DEVICE static Quad join(const Quad (&parts)[Count]) {
    Quad total;
    total.statistics = tile::join<Base, Count>([&](int part) { return parts[part].statistics; },
                                               [&](int part, float weight) {
                                                 if (weight == 0)
                                                   return;  // an empty split may hold NaN
#pragma unroll
                                                 for (int i = 0; i < kQuadChannels; ++i)
                                                   total.values.elements[i] +=
                                                       weight * parts[part].values.elements[i];
                                               });
    return total;
  }

  FOVEAL_DEVICE static Quad from_lane(const Quad& own, int distance) {
    Quad other{{arch::shuffle_xor(own.statistics.reference, distance),
                arch::shuffle_xor(own.statistics.sum, distance)}};
#pragma unroll
    for (int i = 0; i < kQuadChannels; ++i)
      other.values.elements[i] = arch::shuffle_xor(own.values.elements[i], distance);
    return other;
  }
};

}  // namespace foveal::gpu
