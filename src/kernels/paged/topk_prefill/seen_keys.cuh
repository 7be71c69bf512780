// Which keys of a run's block some edge sees. The others' values and scales may hold NaN, which a
// weight of zero would not cancel.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/masks/bit_range.cuh"
#include "kernels/paged/topk_prefill/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill {

inline constexpr int kLaneKeys = kListBlockKeys / tile::kWarpThreads;

FOVEAL_DEVICE int own_key(int index) { return tile::lane_index() + index * tile::kWarpThreads; }

// Bit i is set if the request has `own_key(i)`, but no edge sees it. All lanes call it.
//
// The run must be whole, since atomics decide which edges a part of it has. Fewer than 256 edges
// see only some of a block, so the search is short.
FOVEAL_DEVICE std::uint32_t find_unseen_keys(const Pass& pass, const Run& run) {
  if (!run.ragged) [[likely]] {
    return 0;
  }
  const Edge* const edges = pass.plan.edges + pass.plan.edges_before(pass.first_pack) + run.first;
  std::uint32_t seen[kLaneKeys] = {};
#pragma unroll 1
  for (int first = 0; first < run.edges; first += tile::kWarpThreads) {
    const int index = first + tile::lane_index();
    const KeySpan span{index < run.edges ? edges[index].visible : 0};
    if (arch::any_lane(span.first() == 0 && span.end() == run.keys)) return 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int before = i * tile::kWarpThreads;
      seen[i] |= bits_between(span.first() - before, span.end() - before);
    }
  }

  std::uint32_t unseen = 0;
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
#pragma unroll
    for (int distance = 1; distance < tile::kWarpThreads; distance *= 2) {
      seen[i] |= arch::shuffle_xor(seen[i], distance);
    }
    if (own_key(i) < run.keys) unseen |= (~seen[i] >> tile::lane_index() & 1) << i;
  }
  return unseen;
}

}  // namespace foveal::gpu::paged::topk_prefill
