#pragma once

#include "arch/sm90/barrier.cuh"
#include "core/paged_problem.h"
#include "kernels/indexer/params.h"
#include "kernels/indexer/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::sm90 {

// A warp's scores on their way to memory. The spare column keeps rows in different banks.
struct StagedScores {
  static constexpr int kBlocks = 16;
  float scores[tile::kWarpRows][kBlocks + 1];
};

template <class T, int HeadDim>
struct Storage {
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kWarpgroups = most_warpgroups(HeadDim);
  static constexpr int kThreads = score_threads(kWarpgroups);
  // One more would leave no room for a thread block of the ranking kernel to wait beside this one.
  static constexpr int kSlots = 6 * kNarrowHead / HeadDim;
  static constexpr int kPortionSlots = 4;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerRegisters = kWarpgroups == 3 ? 152 : 224;

  using Element = T;
  using Page = tile::SharedTile<T, kListBlockKeys, HeadDim>;

  Page pages[kSlots];
  float scales[kSlots][kListBlockKeys];
  StagedScores staged[kWarpgroups * tile::kWarpgroupWarps];
  Costs<kThreads> costs;
  Portion portions[kPortionSlots];
  PageNote notes[kSlots];
  tile::Ring<kSlots> page_ring;
  arch::Barrier fp8_landed[kSlots];
  tile::Ring<kPortionSlots> portion_ring;
};

}  // namespace foveal::gpu::indexer::sm90
