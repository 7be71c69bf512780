// The kernel's shared memory. Work items are the dense kernel's.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tma.cuh"
#include "core/dropout.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/medium/instances.h"
#include "kernels/forward/sm90/medium/params.h"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

using dense::Work;

// Travels with each tile of K.
struct alignas(8) Note {
  static constexpr std::uint32_t kSees = 1;      // some row may see some key
  static constexpr std::uint32_t kSeesNext = 2;  // the item has another tile, which they see
  static constexpr std::uint32_t kInRange = 4;   // every row has every key in its range
  static constexpr std::uint32_t kPlain = 8;     // and a score needs only its scale and any bias
  static constexpr std::uint32_t kLast = 16;     // of its work item
  static constexpr std::uint32_t kMasked = 32;   // the mask changes some score
  static constexpr std::uint32_t kHoles = 64;    // some key may hold NaN, since no row sees it

  int first_key;
  std::uint32_t flags;  // a byte for each tile of rows
};

// Who takes an item. Its tiles of rows go to neighbouring warpgroups, and to neighbouring slots.
template <int QuerySlots>
struct alignas(16) Seats {
  int row_tiles;
  int first_warpgroup;
  tile::RingCursor<QuerySlots> queries;

  [[nodiscard]] FOVEAL_DEVICE tile::RingCursor<QuerySlots> queries_of(int row_tile) const {
    const int slot = queries.slot + row_tile;
    return slot < QuerySlots
               ? tile::RingCursor<QuerySlots>{slot, queries.lap_parity}
               : tile::RingCursor<QuerySlots>{slot - QuerySlots, queries.lap_parity ^ 1};
  }
};

template <class T, int ConfigIdx>
struct Storage {
  static constexpr Config kConfig = kConfigs[ConfigIdx];
  static constexpr int kWidth = kConfig.width;
  static constexpr int kWarpgroups = kConfig.warpgroups;
  static constexpr int kStages = kConfig.stages;
  static constexpr int kQuerySlots = kConfig.query_slots;
  static constexpr bool kBiased = kConfig.biased;
  static constexpr bool kDropout = kConfig.dropout;
  static constexpr int kConsumerWarps = kWarpgroups * tile::kWarpgroupWarps;
  static constexpr int kRows = kWarpgroups * tile::kWarpgroupRows;
  // With so few stages, each half of one must be freed as soon as it can be.
  static constexpr bool kValuesApart = kStages <= 2;
  static constexpr int kThreads = (kWarpgroups + 1) * tile::kWarpgroupThreads;
  static constexpr int kWorkSlots = kQuerySlots;  // an item may have one tile of rows
  // An item's last stage waits for the next item, which must not wait for its slots.
  static_assert(kQuerySlots > kWarpgroups);

  // A bias hides keys by itself, unless their scores may be NaN.
  static constexpr std::uint32_t kHides = kBiased ? Note::kHoles : Note::kMasked;

  using Element = T;
  using RowTile = tile::SharedTile<T, tile::kWarpgroupRows, kWidth>;
  using KeyTile = tile::SharedTile<T, kTileKeys, kWidth>;
  using BiasTile = tile::SharedTile<T, tile::kWarpgroupRows, kTileKeys>;
  struct Nothing {};

  // A stage has what one turn on the tensor cores needs: a tile's K and bias, and the V of the tile
  // before, even if that was another item's.
  KeyTile keys[kStages];
  KeyTile values[kStages];
  RowTile rows[kQuerySlots];
  std::conditional_t<kBiased, BiasTile[kStages][kWarpgroups], Nothing> bias;
  Work ticket_work;  // the planner's own
  Work work[kWorkSlots];
  Seats<kQuerySlots> seats[kWorkSlots];
  Note notes[kStages];
  dense::RowPlace row_places[kRows];
  // See dense::WarpRows::find_mask_rows.
  const std::uint32_t* mask_rows[kBiased || kWidth > kWidestMasked ? 1 : kRows];
  std::uint32_t dropout_words[kDropout ? kRows : 1];
  DropoutWords dropout_keys;

  tile::Ring<kStages> kv_ring;
  tile::Ring<kStages> value_ring;  // if kValuesApart
  tile::Ring<kQuerySlots> row_ring;
  tile::Ring<kWorkSlots> work_ring;
  arch::Barrier staged[kQuerySlots];
  arch::Barrier holed_tile_landed;
  arch::Barrier work_wanted;
  arch::Barrier delivered[kConsumerWarps];
};

FOVEAL_DEVICE const std::uint32_t* summary_row(const Params& params, const Work& work,
                                               const tile::KeyBits& bits) {
  return bits.row(work.q_batch, work.first_token / params.block_tokens,
                  work.first_head / params.packed_heads);
}

template <class Tile>
FOVEAL_DEVICE void load_tile(Tile& target, const arch::TensorMap& map, arch::BoxOrigin origin,
                             arch::Barrier& landed) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    origin.at[0] = panel * Tile::kPanelColumns;
    arch::load_box(target.panel_row(panel, 0), map, origin, landed);
  }
}

// In the maps of q and of the output.
FOVEAL_DEVICE arch::BoxOrigin row_tile_origin(const Params& params, const Work& work, int row_tile,
                                              int batch) {
  const int capacity = params.plan.warpgroup_tokens;
  const int end = std::min(work.tokens, (row_tile + 1) * capacity);
  return {{0, work.first_head, (row_tile + 1) * capacity - end, work.first_token + end, batch}};
}

}  // namespace foveal::gpu::medium
