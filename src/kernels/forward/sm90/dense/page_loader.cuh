// One of the two warps that take the loader's place for a paged cache: one loads K and writes the
// notes, and the other loads V. A tile is several boxes, each from one page.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/paged_problem.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/forward/sm90/dense/key_tiles.cuh"
#include "kernels/forward/sm90/dense/page_tiles.cuh"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/key_bits.h"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
class PageLoader {
 public:
  FOVEAL_DEVICE PageLoader(const Params& params, Shared& shared, bool loads_keys)
      : params_(params), shared_(shared), loads_keys_(loads_keys), cursor_{loads_keys ? 0 : 1} {}

  FOVEAL_DEVICE void run() {
    for_each_work(shared_, [&](const Work& work) { load_item(work); });
    if (loads_keys_) shared_.kv_ring.pass_empty(cursor_);  // see Consumer::run
  }

 private:
  using Entry = StoredIndex;
  using Tile = typename Shared::KTile;
  static constexpr int kTileKeys = Shared::kTileKeys;
  static constexpr int kSmallPageKeys = 32;
  static_assert(kTileKeys % kSmallPageKeys == 0);
  static_assert(kTileKeys <= Pages::kLeastBoxKeys * tile::kWarpThreads);

  [[nodiscard]] FOVEAL_DEVICE const PagedBatch& batch() const { return params_.pages.batch; }
  [[nodiscard]] FOVEAL_DEVICE int box_keys() const { return params_.pages.box_keys; }

  [[nodiscard]] FOVEAL_DEVICE const arch::TensorMap& map() const {
    return loads_keys_ ? params_.k_map : params_.v_map;
  }

  // A tile of V lies as the first panels of a tile of K do.
  [[nodiscard]] FOVEAL_DEVICE int panels() const {
    return loads_keys_ ? Tile::kPanels : Shared::VTile::kPanels;
  }

  FOVEAL_DEVICE void load_item(const Work& work) {
    KeyTiles<Shared, false> tiles(params_, work, box_keys(), params_.problem.batch_invariant);
    Entry entry = look_up(work, tiles.upcoming());
    bool asks_for_next = loads_keys_;
    bool last = false;
    while (!last) {
      TileNote note = tiles.next();
      last = (note.flags & TileNote::kLast) != 0;
      if (asks_for_next && tiles.nears_end(note)) {
        if (tile::lane_index() == 0) arch::arrive(shared_.work_wanted);
        asks_for_next = false;
      }

      const int page = entry.below(batch().pages);
      if (loads_keys_ && arch::any_lane(page < 0 && has_box(work, note.first_key))) [[unlikely]] {
        mark_visible_keys(work, note.first_key);
        note.flags |= TileNote::kMasked | TileNote::kExact;
      }
      entry = look_up(work, tiles.upcoming());
      load_tile(work, note, page);
    }
  }

  // Whether this lane stands for a box of the tile that holds some of the item's keys.
  [[nodiscard]] FOVEAL_DEVICE bool has_box(const Work& work, int first_key) const {
    const int row = tile::lane_index() * box_keys();
    return row < kTileKeys && first_key + row + box_keys() > work.key_begin &&
           first_key + row < work.key_end;
  }

  [[nodiscard]] FOVEAL_DEVICE Entry entry_of(const Work& work, int key, bool wanted) const {
    const std::int64_t offset =
        work.kv_batch * batch().table_stride + batch().column_of(key) * batch().table.stride;
    return Entry::load(batch().table, offset, wanted);
  }

  // The table's entry for this lane's box.
  [[nodiscard]] FOVEAL_DEVICE Entry look_up(const Work& work, int first_key) const {
    return entry_of(work, first_key + tile::lane_index() * box_keys(), has_box(work, first_key));
  }

  // Some row of the request sees each loaded key before this one. Only with `prefix_lens` can its
  // last row come before its last key.
  [[nodiscard]] FOVEAL_DEVICE int seen_end(const Work& work) const {
    return batch().prefix_lens.present() ? work.key_end : work.real_key_end;
  }

  FOVEAL_DEVICE void load_tile(const Work& work, const TileNote& note, int lane_page) {
    const auto at = cursor_.take();
    cursor_.take();  // the other warp's
    filler_.fill(
        shared_, at, loads_keys_ ? kTileKeys : seen_end(work) - note.first_key,
        [&] {
          if (loads_keys_) shared_.notes[at.slot] = note;
        },
        [&](Tile& target, arch::Barrier& landed) {
          load_boxes(target, work, note.first_key, lane_page, landed);
        },
        panels());
  }

  // Keys before the item's first, and page -1, are out of the map's bounds and arrive as zeros.
  FOVEAL_DEVICE void load_boxes(Tile& target, const Work& work, int first_key, int lane_page,
                                arch::Barrier& landed) const {
    const int begin = work.key_begin;
    const int head = work.kv_head;
    if (batch().page_size() <= kSmallPageKeys && first_key >= begin) {
      load_small_pages(target, head, lane_page, landed);
      return;
    }
#pragma unroll 1
    for (int box = 0, row = 0; row < kTileKeys; ++box, row += box_keys()) {
      const int start = std::max(first_key + row, begin);
      const int slot = batch().slot_of(start);
      const int page = arch::shuffle(lane_page, box);
      if (arch::elect_one())
        load_panels(target, row, map(), {{0, first_key + row - start, slot, head, page}}, landed,
                    panels());
    }
  }

  // A round of the loop above takes too long for a tile of many boxes, so these go several at once.
  FOVEAL_DEVICE void load_small_pages(Tile& target, int head, int lane_page,
                                      arch::Barrier& landed) const {
    constexpr int kAtOnce = kTileKeys / kSmallPageKeys;
#pragma unroll 1
    for (int box = 0, row = 0; row < kTileKeys; box += kAtOnce, row += kAtOnce * box_keys()) {
      int pages[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pages[i] = arch::shuffle(lane_page, box + i);
      if (!arch::elect_one()) continue;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        load_panels(target, row + i * box_keys(), map(), {{0, 0, 0, head, pages[i]}}, landed,
                    panels());
    }
  }

  // Writes the part of the request's mask that covers a tile with a page out of range. Other blocks
  // may be writing the same values.
  FOVEAL_DEVICE void mark_visible_keys(const Work& work, int first_key) const {
    std::uint32_t* const words = params_.mask_summary.visible.row(work.kv_batch, 0, 0);
    const int first_word = (first_key + tile::kSpanKeys) / tile::kSpanKeys * tile::kSpanWords;
#pragma unroll 1
    for (unsigned word = first_word; word < first_word + 2U * tile::kSpanWords; ++word) {
      const auto key = static_cast<int>((word / tile::kSpanWords - 1) * tile::kSpanKeys +
                                        word % tile::kSpanWords) +
                       tile::lane_index() * tile::kSpanWords;
      const Entry entry = entry_of(work, key, key >= 0 && key < batch().most_keys());
      const std::uint32_t bits = arch::ballot(entry.below(batch().pages) >= 0);
      if (arch::elect_one()) words[word] = bits;
    }
  }

  const Params& params_;
  Shared& shared_;
  bool loads_keys_;
  tile::RingCursor<Shared::kSlots> cursor_;
  SlotFiller<Shared> filler_;
};

}  // namespace foveal::gpu::dense
