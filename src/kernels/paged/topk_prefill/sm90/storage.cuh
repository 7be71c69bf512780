// The block kernel's shared memory, and the messages that its warps leave there.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/block_scales.cuh"
#include "kernels/paged/topk_prefill/params.h"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm90 {

inline constexpr int kConsumers = 3;  // warpgroups, which take tiles in rotation
inline constexpr int kQueryLoaders = 2;
inline constexpr int kBlockThreads = (kConsumers + 1) * tile::kWarpgroupThreads;
inline constexpr int kBlockSlots = 2;
inline constexpr int kQuerySlots = 6;

// Each slot then has one writer and one reader, so no phase can pass a waiter.
static_assert(kQuerySlots % kConsumers == 0 && kQuerySlots % kQueryLoaders == 0);

FOVEAL_DEVICE tile::RingCursor<kQuerySlots> query_slot(unsigned tile_idx) {
  return {static_cast<int>(tile_idx % kQuerySlots), static_cast<int>(tile_idx / kQuerySlots % 2)};
}

template <class T, int HeadDim>
struct Storage {
  using Element = T;
  using KeyTile = tile::SharedTile<T, kListBlockKeys, HeadDim>;
  using QueryTile = tile::SharedTile<T, kTileRows, HeadDim>;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeys = 0;
  static constexpr int kValues = 1;

  KeyTile blocks[kBlockSlots][2];
  QueryTile queries[kQuerySlots];
  BlockScales scales[kBlockSlots][2];
  Run runs[kBlockSlots];  // one with no edges ends the work
  std::uint8_t visible[kQuerySlots][kMaxTileEdges];
  int first_run;
  tile::Ring<kBlockSlots> block_ring;
  tile::Ring<kQuerySlots> query_ring;
};

}  // namespace foveal::gpu::paged::topk_prefill::sm90
