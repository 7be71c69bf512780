// The loader warp: streams each portion's pages, with a note on each.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/streaming.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/tma.cuh"
#include "core/paged_problem.h"
#include "kernels/indexer/fp8_keys.cuh"
#include "kernels/indexer/params.h"
#include "kernels/indexer/portions.cuh"
#include "kernels/indexer/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::sm90 {

// A box takes 128 bytes of each of its keys. Boxes of a whole page would visit each DRAM row once
// for every panel, so where memory is the limit they are short, and the panels take turns.
inline constexpr int kStreamedBoxKeys = 16;

constexpr int box_keys(int warpgroups) {
  return warpgroups == 1 ? kStreamedBoxKeys : kListBlockKeys;
}

struct KeyMap {
  arch::TensorMap key_map{};
};

struct MappedParams : KeyMap, ScoreParams {};

// Calls `visit(panel, key, origin)` for each box of a page, in the order of their addresses.
template <class Page, class Visit>
FOVEAL_DEVICE void for_each_box(const MappedParams& params, int page, const Visit& visit) {
#pragma unroll 1
  for (int key = 0; key < kListBlockKeys; key += box_keys(params.warpgroups)) {
#pragma unroll
    for (int panel = 0; panel < Page::kPanels; ++panel)
      visit(panel, key, arch::BoxOrigin{{panel * Page::kPanelColumns, key, 0, 0, page}});
  }
}

template <class Shared>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const MappedParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    for_each_page(params_.selection, shared_,
                  [&](int page, PageNote note) { load_page(page, note); });
  }

 private:
  using Page = typename Shared::Page;
  // On their way at once, where memory is the limit. More would only queue, and favour some blocks.
  static constexpr int kStreamedPages = (Shared::kSlots + 1) / 2;

  FOVEAL_DEVICE void load_page(int page, PageNote note) {
    const auto at = cursor_.take();
    arch::Barrier& full = shared_.page_ring.full[at.slot];
    shared_.page_ring.wait_empty(at);
    if (params_.warpgroups == 1 && started_++ >= kStreamedPages)
      shared_.page_ring.wait_full(oldest_.take());
    if (!arch::elect_one()) return;
    shared_.notes[at.slot] = page < 0 ? PageNote::absent : note;
    if (page < 0) return arch::arrive(full);
    arch::arrive_expecting(full, sizeof(Page));
    for_each_box<Page>(params_, page, [&](int panel, int key, const arch::BoxOrigin& origin) {
      void* const rows = shared_.pages[at.slot].panel_row(panel, key);
      // With one warpgroup a request has one tile, so nothing reads the page again.
      if (params_.warpgroups == 1) {
        arch::stream_box(rows, params_.key_map, origin, full);
      } else {
        arch::load_box(rows, params_.key_map, origin, full);
      }
    });
  }

  const MappedParams& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kSlots> cursor_;
  tile::RingCursor<Shared::kSlots> oldest_;  // that may not have landed
  std::int64_t started_ = 0;
};

// An FP8 cache takes this many warps in the loader's place. Each has its own slots.
inline constexpr int kFp8Loaders = 3;

template <class Shared>
FOVEAL_DEVICE void load_fp8_pages(const Selection& selection, Shared& shared, int loader) {
  static_assert(Shared::kSlots % kFp8Loaders == 0);
  tile::RingCursor<Shared::kSlots> cursor;
  for_each_page(selection, shared, [&](int page, PageNote note) {
    const auto at = cursor.take();
    if (at.slot % kFp8Loaders != loader) return;
    shared.page_ring.wait_empty(at);
    if (page >= 0)
      load_fp8_keys(shared.pages[at.slot], shared.scales[at.slot], selection.problem, page, 0);
    arch::fence_async_proxy();
    arch::sync_warp();
    if (tile::lane_index() != 0) return;
    shared.notes[at.slot] = page < 0 ? PageNote::absent : note;
    arch::arrive(shared.page_ring.full[at.slot]);
  });
}

}  // namespace foveal::gpu::indexer::sm90
