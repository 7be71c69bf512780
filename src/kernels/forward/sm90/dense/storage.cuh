// The dense kernel's shared memory, and the messages that its warps leave there.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "core/half.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "tile/grouped_tile.cuh"
#include "tile/long_sum.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// A work item. Keys count from the sequence's first, and tokens from the
// item's.
struct alignas(16) Work {
  int first_token;  // in q and the outputs
  int tokens;       // to write; negative when there is no more work
  int live_tokens;  // the rest see no key
  int first_head;

  int key_begin;  // the block loads these keys and no others
  int key_end;
  int window_begin;  // token t sees keys from window_begin + t up to window_end + t
  int window_end;

  int q_batch;
  int out_batch;
  int kv_batch;  // also the mask's entry. With pages, the request
  int kv_head;
  int kv_origin;  // key_begin's token in k and v

  // Only for FP8, except that otherwise the first is the sequence's length.
  int real_key_end;  // key_end, unless a block pattern has moved that past the sequence's end
  std::int64_t first_value_group;
  float key_scale;
  float value_scale;

  int first_step;  // these two only for unions
  int steps;

  int sequence_idx;
  int position;     // of its first token
  int first_query;  // the same, among its sequence's queries

  [[nodiscard]] constexpr bool exists() const { return tokens >= 0; }
};

// What a row of the tile stands for.
struct alignas(8) RowPlace {
  int token;  // within the item; past its end for a row that packing leaves unused
  int head;
};

// Travels with each tile of K.
struct alignas(8) TileNote {
  enum Flag : std::uint8_t {
    kLast = 1,     // of its work item
    kEdge = 2,     // some row's range of keys starts or ends inside it
    kMasked = 4,   // the mask changes some score
    kHoles = 8,    // some key's value may hold NaN, since no row sees it
    kExact = 16,   // the softmax must find its true maximum
    kNewRun = 32,  // FP8: the accumulator moves to the long sum before this tile's P V
  };

  static constexpr int kCountShift = 6;

  int first_key;
  int flags;  // for FP8, with the number of the item's earlier tiles above them

  [[nodiscard]] constexpr int earlier_tiles() const { return flags >> kCountShift; }
};

template <class T, int ConfigIdx>
struct Storage {
  static constexpr Config kConfig = kConfigs[ConfigIdx];
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr int kWarpgroups = kConfig.warpgroups;
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kSlots = kConfig.slots;
  static constexpr bool kQInRegisters = kConfig.q_in_registers;
  static constexpr bool kPlainScores = kConfig.plain_scores;
  static constexpr int kEarlySteps = kConfig.early_steps;
  static constexpr int kStagingColumns = kConfig.staging_columns;
  static constexpr bool kFp8 = kConfig.fp8;
  static constexpr bool kUnions = kConfig.unions;
  static constexpr bool kAlibi = kConfig.alibi;
  static constexpr int kConsumerWarps = kWarpgroups * tile::kWarpgroupWarps;
  static constexpr int kThreads = (kWarpgroups + 1) * tile::kWarpgroupThreads;
  // Consumers hold two items while they pass from one to the next; the loader may be further on.
  static constexpr int kWorkSlots = 4;

  using Element = T;
  using QTile = tile::SharedTile<T, tile::kWarpgroupRows, kHeadDim>;
  using KTile = tile::SharedTile<T, kTileKeys, kHeadDim>;
  using VTile = tile::ValueTile<T, kTileKeys, kValueDim>;

  using LongSum = tile::LongSum<kValueDim>;
  using Staging = tile::SharedTile<BFloat16, tile::kWarpgroupRows, std::max(kStagingColumns, 1)>;
  struct Nothing {};

  // Tiles of K and V alternate in one ring.
  union Slot {
    KTile k;
    VTile v;
  };

  Slot slots[kSlots];
  QTile q[kWarpgroups];
  union {
    std::conditional_t<(kStagingColumns > 0), Staging, Nothing> staging;
    std::conditional_t<kFp8, typename LongSum::Storage, Nothing> long_sum;
  } outputs[kWarpgroups];
  Work work[kWorkSlots];
  TileNote notes[kSlots];
  RowPlace row_places[kWarpgroups * tile::kWarpgroupRows];
  const std::uint32_t* mask_rows[kWarpgroups * tile::kWarpgroupRows];  // see find_mask_rows

  tile::Ring<kSlots> kv_ring;
  tile::Ring<1> q_ring;
  tile::Ring<kWorkSlots> work_ring;
  arch::Barrier work_wanted;
  arch::Barrier holed_tile_landed;

  std::uint32_t choosers[kSlots];  // for unions, a part of the note
};

// How a loader's warp follows the planner.
template <class Shared, class Visit>
FOVEAL_DEVICE void for_each_work(Shared& shared, const Visit& visit) {
  tile::RingCursor<Shared::kWorkSlots> cursor;
  while (true) {
    const auto at = cursor.take();
    shared.work_ring.wait_full(at);
    const Work& work = shared.work[at.slot];
    if (!work.exists()) return;
    visit(work);
    shared.work_ring.release(at);
  }
}

}  // namespace foveal::gpu::dense
