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
template <int Panels, class Visit>
FOVEAL_DEVICE void for_each_box(const MappedParams& params, int page, int panel_columns,
                                const Visit& visit) {
#pragma unroll 1
  for (int key = 0; key < kListBlockKeys; key += box_keys(params.warpgroups)) {
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel)
      visit(panel, key, arch::BoxOrigin{{panel * panel_columns, key, 0, 0, page}});
  }
}

template <class Shared, bool Fp8>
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
  static constexpr int kPacking = Fp8 ? 2 : 1;
  static constexpr int kPanels = Page::kPanels / kPacking;  // that it fills: the last ones

  FOVEAL_DEVICE void load_page(int page, PageNote note) {
    const auto at = cursor_.take();
    arch::Barrier& full = Fp8 ? shared_.fp8_landed[at.slot] : shared_.page_ring.full[at.slot];
    shared_.page_ring.wait_empty(at);
    if (!Fp8 && params_.warpgroups == 1 && started_++ >= kStreamedPages)
      shared_.page_ring.wait_full(oldest_.take());
    if (!arch::elect_one()) return;
    shared_.notes[at.slot] = page < 0 ? PageNote::absent : note;
    if (page < 0) return arch::arrive(full);
    arch::arrive_expecting(full, sizeof(Page) / kPacking);
    for_each_box<kPanels>(params_, page, Page::kPanelColumns * kPacking,
                          [&](int panel, int key, const arch::BoxOrigin& origin) {
                            void* const rows = shared_.pages[at.slot].panel_row(
                                Page::kPanels - kPanels + panel, key);
                            // With one warpgroup a request has one tile, so nothing reads the page
                            // again.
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

// These warps share each page of an FP8 cache, between the loader and the consumers.
inline constexpr int kWideners = 2;

template <class Shared>
FOVEAL_DEVICE void widen_pages(const Selection& selection, Shared& shared, int widener) {
  constexpr int kOwnKeys = kListBlockKeys / kWideners;
  const SelectProblem& problem = selection.problem;
  const int first_key = widener * kOwnKeys;
  tile::RingCursor<Shared::kSlots> cursor;
  for_each_page(selection, shared, [&](int page, PageNote /*note*/) {
    const auto at = cursor.take();
    if (page >= 0 && problem.key_scale.data != nullptr) {
      shared.page_ring.wait_empty(at);
      copy_scales<kOwnKeys>(shared.scales[at.slot] + first_key, problem.key_scale, page, first_key);
    }
    arch::wait(shared.fp8_landed[at.slot], at.lap_parity);
    if (page >= 0) widen<kOwnKeys>(shared.pages[at.slot], first_key, problem.keys.dtype);
    arch::fence_async_proxy();
    arch::sync_warp();
    if (tile::lane_index() == 0) arch::arrive(shared.page_ring.full[at.slot]);
  });
}

}  // namespace foveal::gpu::indexer::sm90
