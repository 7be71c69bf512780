// A loader warp: streams its share of the keys of each tile, from an item's last tile to its first.
// A lone warp runs an instruction about every five clocks, so these are kept few.
//
// A lane stands for a key. Whole boxes of large pages come by TMA. Other keys are gathered a row at
// a time. Those that the item does not have become zeros, since their slots may hold NaN.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/gather.cuh"
#include "arch/sm90/tma.cuh"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

template <class Shared>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Params& params, Shared& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  FOVEAL_DEVICE void run() {
    for_each_work(shared_, [&](const Work& work, int slot) { load_item(work, slot); });
    arch::commit_copies();
    arch::wait_for_copies<0>();
  }

 private:
  static constexpr int kTileKeys = Shared::kTileKeys;
  static constexpr int kRunKeys = tile::kWarpThreads;
  static constexpr int kRuns = kTileKeys / kRunKeys / Shared::kLoaders;
  // Long enough for the planner to draw a ticket, and for its first entries to arrive.
  static constexpr int kNoticeTiles = 3;
  static constexpr std::uint32_t kNoChunk = ~0U;
  using Tile = typename Shared::Loaded;

  // What does not change within an item.
  struct Source {
    const std::int32_t* table;
    Span keys;
    int head;
    bool streams;

    [[nodiscard]] FOVEAL_DEVICE bool wants(int key) const {
      return key >= keys.begin && key < keys.end;
    }
  };

  struct Run {
    int page;  // -1 if the key is absent
    int slot;
    std::uint32_t present;
  };

  [[nodiscard]] FOVEAL_DEVICE const PagedBatch& batch() const { return params_.problem.batch; }
  [[nodiscard]] FOVEAL_DEVICE int first_row(int run) const {
    return (index_ * kRuns + run) * kRunKeys;
  }

  [[nodiscard]] FOVEAL_DEVICE StoredIndex look_up(const Source& source, int key) const {
    const auto* const entry = reinterpret_cast<const std::int32_t*>(
        reinterpret_cast<const char*>(source.table) +
        std::uint64_t{static_cast<unsigned>(batch().column_of(key))} * params_.column_bytes);
    return {source.wants(key) ? entry[0] : -1,
            source.wants(key) && params_.has_wide_table ? entry[1] : 0};
  }

  [[nodiscard]] FOVEAL_DEVICE Run run_at(int key, StoredIndex entry) const {
    // In one comparison, or ptxas tests the high word as soon as it is asked for, a tile too early.
    const std::uint64_t value =
        std::uint64_t{static_cast<unsigned>(entry.high)} << 32 | static_cast<unsigned>(entry.low);
    const int page = value < static_cast<unsigned>(batch().pages) ? entry.low : -1;
    return {page, batch().slot_of(key), arch::ballot(page >= 0)};
  }

  FOVEAL_DEVICE void load_item(const Work& work, int work_slot) {
    const Source source{index_address(batch().table, work.table_row * batch().table_stride),
                        work.keys, tile::uniform(work.kv_head),
                        tile::uniform(work.streams ? 1 : 0) != 0};
    const int tiles = tile::uniform(work.tiles);
    int first_key = tile::uniform(work.first_key) + (tiles - 1) * kTileKeys;
    const int own_row = first_row(0) + tile::lane_index();
    StoredIndex entries[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      entries[run] = look_up(source, first_key + own_row + run * kRunKeys);
    const Span clear{tile::uniform(work.clear.begin), tile::uniform(work.clear.end)};
    const int item_flags = tile::uniform(work.is_exact ? TileNote::kExact : 0);

#pragma unroll 1
    for (int left = tiles; left > 0; --left, first_key -= kTileKeys) {
      int flags = item_flags | extras_.slot << TileNote::kExtrasShift;
      if (left == 1) flags |= TileNote::kLast;
      if (first_key < clear.begin || first_key + kTileKeys > clear.end) flags |= TileNote::kEdge;

      Run runs[kRuns];
      bool lacks_page = false;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int key = first_key + own_row + run * kRunKeys;
        runs[run] = run_at(key, entries[run]);
        lacks_page |= runs[run].page < 0 && source.wants(key);
        entries[run] = look_up(source, key - kTileKeys);
      }
      if (arch::any_lane(lacks_page)) [[unlikely]] {
        params_.log.record_if(lacks_page, audit::Fault::block_table);
        flags |= TileNote::kHoles;
      }
      load_tiles(source, runs, first_key, flags);
      extras_.take();
      if (index_ == 0 && left == std::min(tiles, int{kNoticeTiles}) && tile::lane_index() == 0)
        arch::arrive(shared_.nearly_loaded[work_slot]);
    }
  }

  // Side 0 is K, and side 1 is V. They are often neighbours in DRAM, so they go together,
  // unless they are gathered from L2 and K must not wait.
  FOVEAL_DEVICE void load_tiles(const Source& source, const Run (&runs)[kRuns], int first_key,
                                int flags) {
    auto& ring = shared_.load_ring();
    const int slot = cursor_.slot;
    ring.wait_empty(cursor_.take());
    const auto values_at = cursor_.take();
    if (source.streams || params_.box_keys > 0) ring.wait_empty(values_at);
    int bytes = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (!is_in_boxes(runs[run])) continue;
      bytes += sizeof(Tile) / (kTileKeys / kRunKeys);
      load_boxes(slot, first_row(run), source, runs[run]);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (is_in_boxes(runs[run])) continue;
        if (side == 1) ring.wait_empty(values_at);
        gather(shared_.loaded(slot + side), first_row(run), params_.caches[side], source.head,
               runs[run]);
        if (side == 0 && Shared::kFp8 && params_.scales_vary)
          gather_scales(first_row(run), source.head, runs[run]);
        arch::report_copies(ring.full[slot + side]);
      }
      arch::sync_warp();
      if (arch::elect_one()) {
        if (side == 0) write_note(slot, runs, first_key, flags);
        arch::arrive_expecting(ring.full[slot + side], bytes);
      }
      arch::sync_warp();
    }
  }

  FOVEAL_DEVICE void write_note(int slot, const Run (&runs)[kRuns], int first_key, int flags) {
    auto& note = shared_.loaded_note(slot);
    note.first_key = first_key;
    reinterpret_cast<std::uint8_t*>(&note.flags)[index_] = static_cast<std::uint8_t>(flags);
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      shared_.extras[extras_.slot].present[index_ * kRuns + run] = runs[run].present;
  }

  // Whether each box has all its keys, or none.
  [[nodiscard]] FOVEAL_DEVICE bool is_in_boxes(const Run& run) const {
    return params_.box_keys > 0 && ((run.present ^ run.present << 1) & params_.inner_keys) == 0;
  }

  // Page -1 is out of the map's bounds, and arrives as zeros.
  FOVEAL_DEVICE void load_boxes(int slot, int row, const Source& source, const Run& run) const {
    constexpr int kHalf = kRunKeys / 2;
    const int pages[2] = {tile::uniform(run.page), arch::shuffle(run.page, kHalf)};
    const int slots[2] = {tile::uniform(run.slot), arch::shuffle(run.slot, kHalf)};
    if (arch::elect_one()) {
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        if (box > 0 && params_.box_keys == kRunKeys) break;
#pragma unroll
        for (int i = 0; i < 2 * Tile::kPanels; ++i) {
          const int panel = i % Tile::kPanels;
          const int side = i / Tile::kPanels;
          arch::load_box_once(
              shared_.loaded(slot + side).panel_row(panel, row + box * kHalf), params_.maps[side],
              {{panel * Tile::kPanelColumns, slots[box], 0, source.head, pages[box]}},
              shared_.load_ring().full[slot + side], source.streams);
        }
      }
    }
    arch::sync_warp();
  }

  // An instruction takes a cache line from each of a few rows.
  FOVEAL_DEVICE static void gather(Tile& target, int first_row, const CacheChunks& cache,
                                   unsigned head, const Run& run) {
    constexpr int kRowChunks = Shared::kHeadDim / (Tile::kPanelColumns / tile::kPanelChunks);
    constexpr int kRowLanes = kRowChunks == 4 ? 4 : tile::kPanelChunks;
    // The shuffle hides its origin, or ptxas would keep all that follows from it in registers.
    const unsigned lane =
        arch::shuffle(tile::lane_index(), tile::lane_index()) & (tile::kWarpThreads - 1);
    const int own_row = static_cast<int>(lane / kRowLanes);
    const int own_chunk = static_cast<int>(lane % kRowLanes);
    const std::uint32_t own_offset = run.page < 0 ? kNoChunk
                                                  : run.page * cache.page_stride +
                                                        run.slot * cache.slot_stride +
                                                        head * cache.head_stride;
#pragma unroll
    for (int row = 0; row < kRunKeys; row += tile::kWarpThreads / kRowLanes) {
      const std::uint32_t offset = arch::shuffle(own_offset, own_row + row);
      const auto* const source =
          static_cast<const arch::Bytes16*>(cache.data) + (offset + own_chunk);
      arch::Bytes16* const destination =
          target.chunk(row % tile::kSwizzleRows + own_row, own_chunk) +
          (first_row + row / tile::kSwizzleRows * tile::kSwizzleRows) * tile::kPanelChunks;
#pragma unroll
      for (int chunk = 0; chunk < kRowChunks; chunk += kRowLanes) {
        arch::copy_async(destination + chunk * kTileKeys, source + chunk,
                         offset != kNoChunk && own_chunk + chunk < cache.row_chunks);
      }
    }
  }

  FOVEAL_DEVICE void gather_scales(int first_row, int head, const Run& run) const {
    const auto copy = [&](float* scales, const Scales& source) {
      float* const own = scales + first_row + tile::lane_index();
      if (source.data == nullptr) {
        *own = 1;
      } else {
        arch::copy_float_async(
            own, source.data + source.strides.offset(std::max(run.page, 0), run.slot, head),
            run.page >= 0);
      }
    };
    copy(shared_.extras[extras_.slot].k_scales, params_.problem.k.scale);
    copy(shared_.extras[extras_.slot].v_scales, params_.problem.v.scale);
  }

  const Params& params_;
  Shared& shared_;
  int index_;
  tile::RingCursor<Shared::kFp8 ? Shared::kStages : Shared::kSlots> cursor_;
  tile::RingCursor<Shared::kExtras> extras_;
};

}  // namespace foveal::gpu::paged::batch
