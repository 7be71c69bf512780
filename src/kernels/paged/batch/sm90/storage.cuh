// The attention kernel's shared memory, and the messages that its warps leave there.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/thread.cuh"
#include "core/geometry.h"
#include "core/half.h"
#include "kernels/paged/batch/sm90/jobs.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/schedule.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

inline constexpr int kWarpgroups = kTileRows / tile::kWarpgroupRows;
inline constexpr int kConsumerWarps = kWarpgroups * tile::kWarpgroupWarps;
inline constexpr int kProducerWarps = 2 * tile::kWarpgroupWarps;
inline constexpr int kWideners = tile::kWarpgroupWarps;
inline constexpr int kThreads = (kProducerWarps + kConsumerWarps) * tile::kWarpThreads;
inline constexpr int kWorkSlots = 32;

// An item.
struct alignas(16) Work {
  int rows;  // 0 when there is no more work
  int tiles;
  int first_row;  // in its job
  int job;

  Span keys;   // the block loads these and no others
  Span clear;  // every row sees these

  int first_key;  // of its first tile
  int table_row;
  int kv_head;
  bool streams;   // no other item reads its keys
  bool is_exact;  // see TileNote::kExact

  int pieces;  // of its unit
  int slot;    // these two only if there are several
  int second_slot;
  bool is_first_piece;

  // Otherwise one warpgroup takes it.
  [[nodiscard]] constexpr bool is_paired() const { return rows > tile::kWarpgroupRows; }
};

// Travels with each tile of K.
struct TileNote {
  enum Flag : std::uint8_t {
    kLast = 1,   // of its item
    kEdge = 2,   // some row does not see some key
    kHoles = 4,  // some key's page is not in the cache
    kExact = 8,  // the softmax must find its true maximum
  };

  static constexpr int kExtrasShift = 4;
};

template <int Loaders>
struct alignas(8) NoteOf : TileNote {
  using Bytes = std::conditional_t<(Loaders > 4), std::uint64_t, std::uint32_t>;

  Bytes flags;  // one from each loader: its flags, and above them the place of the extras
  int first_key;

  [[nodiscard]] constexpr int extras() const {
    return static_cast<int>(flags & 0xFF) >> kExtrasShift;
  }

  [[nodiscard]] constexpr bool has(unsigned wanted) const {
    return (flags & wanted * (~Bytes{} / 0xFF >> 8 * (sizeof(Bytes) - Loaders))) != 0;
  }
};

// What only some tiles need. It outlasts the slot of K.
template <int Keys, bool Fp8>
struct alignas(16) TileExtras {
  float k_scales[Fp8 ? Keys : 1];
  float v_scales[Fp8 ? Keys : 1];  // with the gain of tile::ValueGain
  std::uint32_t present[Keys / tile::kWarpThreads];
  float gain_change;
  float inverse_gain;
};

// T is the type of the products' operands, which is Half over an FP8 cache.
template <class T, int HeadDim, bool Fp8>
struct Storage {
  static constexpr Config kConfig = config_for(HeadDim, Fp8);
  static constexpr int kHeadDim = HeadDim;
  static constexpr bool kFp8 = Fp8;
  static constexpr int kTileKeys = kConfig.tile_keys;
  static constexpr int kSlots = kConfig.slots;
  static constexpr int kStages = std::max(kConfig.stages, 1);
  static constexpr int kExtras = (kConfig.stages + kSlots) / 2 + 1;
  static constexpr bool kQInRegisters = HeadDim <= 128;
  static constexpr int kLoaders = kConfig.loaders;

  using Element = T;
  using Tile = tile::SharedTile<T, kTileKeys, HeadDim>;
  using Stage = tile::SharedTile<E4M3, kTileKeys, HeadDim>;
  using Loaded = std::conditional_t<Fp8, Stage, Tile>;
  using QTile = tile::SharedTile<T, tile::kWarpgroupRows, HeadDim>;
  using Note = NoteOf<kLoaders>;
  using Extras = TileExtras<kTileKeys, Fp8>;
  struct Nothing {};

  struct Planning {
    GroupFinder groups;
    Scheduler scheduler;
  };

  // Tiles of K and V alternate in each ring.
  union {
    Tile slots[kSlots];
    Planning planning;
  };
  [[no_unique_address]] std::conditional_t<Fp8, Stage[kStages], Nothing> stages;
  [[no_unique_address]] std::conditional_t<kQInRegisters, Nothing, QTile[kWarpgroups]> q;

  Jobs jobs;
  Schedule schedule;
  Work work[kWorkSlots];
  RowPlace row_places[kTileRows];
  Extras extras[kExtras];
  Note notes[kSlots];
  Note stage_notes[kStages];
  bool has_matches;

  tile::Ring<kSlots> kv_ring;
  tile::Ring<kStages> stage_ring;
  tile::Ring<kWorkSlots> work_ring;
  arch::Barrier nearly_loaded[kWorkSlots];

  // Where the loaders write.
  FOVEAL_DEVICE auto& load_ring() {
    if constexpr (Fp8)
      return stage_ring;
    else
      return kv_ring;
  }

  FOVEAL_DEVICE Loaded& loaded(int slot) {
    if constexpr (Fp8)
      return stages[slot];
    else
      return slots[slot];
  }

  FOVEAL_DEVICE Note& loaded_note(int slot) { return Fp8 ? stage_notes[slot] : notes[slot]; }
};

// How a warp follows the planner. `visit` also gets the item's place in the ring.
template <class Shared, class Visit>
FOVEAL_DEVICE void for_each_work(Shared& shared, const Visit& visit) {
  tile::RingCursor<kWorkSlots> cursor;
  while (true) {
    const auto at = cursor.take();
    shared.work_ring.wait_full(at);
    const Work& work = shared.work[at.slot];
    if (work.rows == 0) return;
    visit(work, at.slot);
    shared.work_ring.release(at);
  }
}

}  // namespace foveal::gpu::paged::batch
