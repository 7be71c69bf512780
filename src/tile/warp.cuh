// Where a thread stands in its warp and warpgroup, and reductions across lanes.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::tile {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
inline constexpr int kWarpRows = 16;  // of an accumulator
inline constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;

FOVEAL_DEVICE int lane_index() { return arch::thread_index() & (kWarpThreads - 1); }

// For a value that all lanes already share: tells the compiler so, and it then keeps branches and
// matrix descriptors that depend on the value in uniform registers.
FOVEAL_DEVICE int uniform(int value) { return arch::shuffle(value, 0); }

FOVEAL_DEVICE int warp_index() { return uniform(arch::thread_index() / kWarpThreads); }

// Each reduces over groups of `Lanes` neighbouring lanes, and gives every lane its group's result.
template <int Lanes>
FOVEAL_DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    value = arch::max(value, arch::shuffle_xor(value, distance));
  }
  return value;
}

template <int Lanes>
FOVEAL_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    value += arch::shuffle_xor(value, distance);
  }
  return value;
}

// The sum over this lane and those before it in its group.
template <int Lanes = kWarpThreads, class Int>
FOVEAL_DEVICE Int running_sum(Int value) {
  const int lane = lane_index();
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const Int earlier = arch::shuffle(value, (lane - distance) & (kWarpThreads - 1));
    if (lane % Lanes >= distance) value += earlier;
  }
  return value;
}

}  // namespace foveal::tile
