// The loader's work on FP8 values, which a pre-pass has transposed in groups of 16 keys.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/grouped_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// Groups that hold none of the item's keys come from the margin of zeros.
template <class T, int Keys, int Channels>
FOVEAL_DEVICE void load_groups(tile::GroupedTile<T, Keys, Channels>& target, const Params& params,
                               const Work& work, int first_key, arch::Barrier& landed) {
  using Tile = tile::GroupedTile<T, Keys, Channels>;
  const auto load = [&](int begin, int end, std::int64_t source_group) {
    if (begin == end) return;
    arch::load_bytes(target.groups[begin], params.values.data + source_group * Tile::kGroupBytes,
                     (end - begin) * Tile::kGroupBytes, landed);
  };
  const auto group_of = [&](int key) { return std::clamp(key - first_key, 0, Keys) / kGroupKeys; };
  const int begin = group_of(work.key_begin);
  const int end = std::max(group_of(work.real_key_end + kGroupKeys - 1), begin);
  arch::arrive_expecting(landed, sizeof(Tile));
  load(begin, end, work.first_value_group + first_key / kGroupKeys + begin);
  load(0, begin, 0);
  load(end, Tile::kGroups, 0);
}

// Zeroes the keys whose bit is clear. Bit i of `real[side]` is key 2 * (lane % 4) + side + 8 * i,
// and those are the keys in word lane % 4 of every channel.
template <class T, int Keys, int Channels>
FOVEAL_DEVICE void clear_keys(tile::GroupedTile<T, Keys, Channels>& values,
                              const std::uint32_t (&real)[2]) {
  const int lane = tile::lane_index();
#pragma unroll 1
  for (int group = 0; group < Keys / kGroupKeys; ++group) {
    std::uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) kept |= (real[i % 2] >> (2 * group + i / 2) & 1) * 0xFFU << (8 * i);
    if (kept == ~0U) continue;
#pragma unroll 4
    for (int channel = lane / 4; channel < Channels; channel += tile::kWarpThreads / 4) {
      values.groups[group][channel].words[lane % 4] &= kept;
    }
  }
}

}  // namespace foveal::gpu::dense
