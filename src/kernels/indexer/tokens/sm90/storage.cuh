#pragma once

#include "core/half.h"
#include "core/token_problem.h"
#include "kernels/indexer/tokens/params.h"
#include "kernels/indexer/tokens/plan.cuh"
#include "tile/fragments.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens::sm90 {

inline constexpr int kThreads = (kWarpgroups + 1) * tile::kWarpgroupThreads;
inline constexpr int kColumns = kLaneHeads * tile::kRowLanes;
inline constexpr int kSlots = 18;
static_assert(kSlots % kWarpgroups == 0, "split tiles must keep each slot with one consumer");

// A tile takes about as long to come from memory as the consumers take to multiply it.
struct Costs {
  static constexpr int kStart = 3;
  static constexpr int tile(int /*tokens*/) { return 1; }
};

struct Storage {
  tile::SharedTile<E4M3, kTileKeys, kIndexChannels> keys[kSlots];
  tile::SharedTile<E4M3, kColumns, kIndexChannels> queries[kWarpgroups];
  float scales[kSlots][kTileKeys];
  Plan<kThreads, Costs> plan;
  tile::Ring<kSlots> ring;
};

}  // namespace foveal::gpu::indexer::tokens::sm90
