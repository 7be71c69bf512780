// The one-pass kernel's shared memory.
#pragma once

#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/elements.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

// Up to 128 keys, and the queries that stream past them.
struct KeyItem {
  enum class Link : std::uint8_t { kNone, kInner, kLast };  // in a chain

  OwnTile tiles[kItemTiles];
  Source place;  // in d_k and d_v
  int steps;     // negative when there is no more work
  Link link;

  // For the loader.
  Span clear[kItemTiles];  // the queries whose windows hold all of a tile's keys that count
  Span queries;            // those of the sequence that count
  Span reach;              // the tiles of those that the item goes through, but for lists
  int sequence;
  int key_batch;
  int query_batch;
  int first_query;
  int first_slot;  // of the sequence's sums
  int first_tile;  // of keys
  int part;
};

// Where a step's d_q goes. Outside a chain, a sender adds it to `sums`. In one, it waits there, and
// the last item rounds it into the gradient.
struct Errand {
  float* sums;
  std::int64_t offset;  // in the gradient, of row 0
  Span rows;            // that count
  bool resumes;         // an earlier item has left some in `sums`
};

template <class T, int HeadDim, bool General>
struct OnePassStorage {
  using Element = T;
  using Pair = TilePair<T, HeadDim>;
  static constexpr int kHeadDim = HeadDim;
  static constexpr bool kGeneral = General;
  static constexpr int kConsumerWarps = kItemTiles * tile::kWarpgroupWarps;
  static constexpr bool kNarrow = HeadDim <= kMostNarrowHead;
  static constexpr int kOwnSlots = kNarrow ? 3 : 1;
  static constexpr int kSlots = kNarrow ? 4 : 3;
  static constexpr int kSumChannels = sum_channels(HeadDim);
  // No writer is ever this many ahead of a reader, so they need no barriers of their own.
  static constexpr int kItems = kOwnSlots + 2;
  static constexpr int kErrands = 8;

  using SumTile = tile::Vector<float, 4>[kItemTiles][tile::kWarpgroupWarps][kSumChannels / 8]
                                        [tile::kWarpThreads];

  Pair own[kOwnSlots][kItemTiles];
  Pair slots[kSlots];
  tile::SharedTile<T, kItemKeys, kTileTokens> d_scores[2];  // [key, query]
  SumTile staged;
  Note notes[kSlots];
  KeyItem items[kItems];
  Errand errands[kErrands];
  int staged_errands[kItemTiles];  // negative at the end
  tile::Ring<2> plans;
  tile::Ring<kOwnSlots> own_ring;
  tile::Ring<kSlots> ring;
  tile::Ring<1> staged_rings[kItemTiles];
  arch::Barrier landed;
};

}  // namespace foveal::gpu::backward::sm90
