// The one-pass kernel's shared memory.
#pragma once

#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/elements.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

struct KeyItem {
  OwnRows rows[OnePassParams::kWarpgroups];
  Band band;
  Source place;  // in d_k and d_v; its head is negative when there is no more work
};

// What a sender does with the next d_q that its warpgroup stages.
struct Errand {
  float* sums;  // null if it is of no step
  bool is_end;
};

template <class T, int HeadDim>
struct OnePassStorage {
  using Element = T;
  using Pair = TilePair<T, HeadDim>;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kWarpgroups = OnePassParams::kWarpgroups;
  static constexpr int kConsumerWarps = kWarpgroups * tile::kWarpgroupWarps;
  static constexpr int kSlots = HeadDim <= 64 ? 6 : 3;
  static constexpr int kSumChannels = HeadDim / kWarpgroups;
  // The loader is never this many ahead of a sender, so they need no barrier.
  static constexpr int kErrands = 16;

  Pair own[kWarpgroups];
  Pair slots[kSlots];
  tile::SharedTile<T, kWarpgroups * kTileTokens, kTileTokens> d_scores[2];  // [key, query]
  tile::Vector<float, 4> staged[kWarpgroups][tile::kWarpgroupWarps][kSumChannels / 8]
                               [tile::kWarpThreads];
  Note notes[kSlots];
  KeyItem item;
  Errand errands[kErrands];
  tile::Ring<1> own_ring;
  tile::Ring<kSlots> ring;
  tile::Ring<1> staged_rings[kWarpgroups];
};

}  // namespace foveal::gpu::backward::sm90
