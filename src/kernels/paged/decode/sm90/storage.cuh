// The kernel's shared memory, and a warp's place in the call.
#pragma once

#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/paged/decode/sm90/params.h"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm90 {

struct Role {
  int warp;
  int rank;
  int cluster_blocks;
  int token;
  int kv_head;

  FOVEAL_DEVICE explicit Role(const Params& params)
      : warp(tile::warp_index()), cluster_blocks(1 << params.cluster_shift) {
    const int cluster = arch::block_index() >> params.cluster_shift;
    rank = arch::block_index() & (cluster_blocks - 1);
    token = cluster / params.kv_heads;
    kv_head = cluster % params.kv_heads;
  }

  [[nodiscard]] FOVEAL_DEVICE bool scouts() const { return warp == kWarps; }
};

// The weights of a row's keys are exp(logit - reference).
struct alignas(16) Statistics {
  float reference;
  float sum;
};

// A row, over some of its keys. The padding keeps the rows of one store in different banks.
template <int HeadDim>
struct PartialRow {
  alignas(32) float values[HeadDim];
  Statistics statistics;
};

template <int HeadDim>
using StepTile = tile::SharedTile<std::uint16_t, kStepKeys, HeadDim>;

template <int HeadDim>
struct Step {
  StepTile<HeadDim> k;
  StepTile<HeadDim> v;
};

// The scores need not wait for V.
struct StepBarriers {
  arch::Barrier k;
  arch::Barrier v;
};

// A warp's first slot takes its results in the end.
template <int HeadDim>
union Slot {
  Step<HeadDim> step;
  PartialRow<HeadDim> rows[kMostRows];
};

// The slots follow it: `Params::slots` for each warp, and one for the scout.
template <int HeadDim>
struct alignas(Slot<HeadDim>) Storage {
  PartialRow<HeadDim> inbox[kMostRows];  // for each row that the block ends, one from every block
  arch::Barrier inbox_full;
  StepBarriers slot_full[kWarps + 1][kMostSlots];

  static constexpr int bytes(int slots) {
    return static_cast<int>(sizeof(Storage) + (kWarps * slots + 1) * sizeof(Slot<HeadDim>));
  }

  FOVEAL_DEVICE Slot<HeadDim>* slots_of(int warp, int slots) {
    return reinterpret_cast<Slot<HeadDim>*>(this + 1) + warp * slots;
  }
};

}  // namespace foveal::gpu::paged::decode::sm90
