// The block-sparse kernel's shared memory, and the messages that its warps leave there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm90/barrier.cuh"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "tile/grouped_tile.cuh"
#include "tile/long_sum.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {

struct alignas(16) Work {
  static constexpr int kNoToken = -1;

  const Step* steps;
  const Choices* choices;  // null if each tile has one part
  int step_count;          // negative when there is no more work
  int batch;
  Sight sight;
  int kv_head;
  int clear_begin;  // every row sees these keys
  int clear_end;
  int first_head[kItemWarps];
  int block_row[kItemWarps];
  std::uint8_t first_row[kItemWarps];  // within its part
  int tokens[kItemTiles * kTileRows];  // of each row

  [[nodiscard]] constexpr bool exists() const { return step_count >= 0; }
};

// Tells a warpgroup where its next step is.
struct Note {
  enum Flag : std::uint8_t {
    kOddLap = 1,
    kEdge = 2,  // some row does not see some of its 64 columns
    kEnd = 4,   // there is no step: the item is over
  };
  // A bit for each warp whose part did not choose all of the pieces, and for each that chose none.
  static constexpr int kPartialShift = 8;
  static constexpr int kIdleShift = kPartialShift + kItemWarps;
  static constexpr int kWarpBits = 15 << kPartialShift | 15 << kIdleShift;
  static constexpr int kSlotShift = kIdleShift + kTileWarps;

  int bits;

  [[nodiscard]] constexpr bool has(Flag flag) const { return (bits & flag) != 0; }
  [[nodiscard]] constexpr bool hides_scores() const { return (bits & (kEdge | kWarpBits)) != 0; }
  [[nodiscard]] constexpr bool is_partial() const { return (bits & kWarpBits) != 0; }
  [[nodiscard]] constexpr bool is_idle(int warp) const {
    return (bits >> warp & 1 << kIdleShift) != 0;
  }
  [[nodiscard]] constexpr int slot() const { return bits >> kSlotShift; }
};

template <class T, int HeadDim>
struct Storage {
  static constexpr int kHeadDim = HeadDim;
  static constexpr bool kFp8 = sizeof(T) == 1;
  static constexpr int kSlots = HeadDim <= 64 ? 12 : (kFp8 ? 8 : 7);
  static constexpr int kWorkSlots = 2;
  static constexpr int kConsumerWarps = kItemWarps;
  static constexpr int kLoaderWarps = 2;
  static constexpr int kThreads = (kItemTiles + 1) * tile::kWarpgroupThreads;
  // An unread note holds a slot or a work item, so a queue never overflows.
  static constexpr int kNotes = 16;
  static_assert(kNotes > kSlots + kWorkSlots);

  using Element = T;
  using KeyTile = tile::SharedTile<T, kStepKeys, HeadDim>;
  using ValueTile = tile::ValueTile<T, kStepKeys, HeadDim>;
  using LongSum = tile::LongSum<HeadDim>;
  struct Nothing {};

  struct Slot {
    KeyTile k;
    ValueTile v;
  };

  // Side by side, so that a consumer works out one address.
  struct Mail {
    arch::Barrier posted;
    Note note;
  };

  Slot slots[kSlots];
  std::conditional_t<kFp8, typename LongSum::Storage[kItemTiles], Nothing> long_sums;
  Step steps[kSlots];
  Choices choices[kSlots];
  Work work[kWorkSlots];
  Mail queues[kItemTiles][kNotes];
  tile::Ring<kSlots> kv_ring;
  tile::Ring<kWorkSlots> work_ring;
};

}  // namespace foveal::gpu::block_sparse
