// How the loaders and consumers follow the planner. A whole warp calls each.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/indexer/params.h"
#include "kernels/indexer/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

template <class Shared, class Visit>
FOVEAL_DEVICE void for_each_portion(Shared& shared, const Visit& visit) {
  tile::RingCursor<Shared::kPortionSlots> cursor;
  while (true) {
    const auto at = cursor.take();
    shared.portion_ring.wait_full(at);
    const Portion& portion = shared.portions[at.slot];
    const int rows = tile::uniform(portion.rows);
    if (rows == 0) return;
    visit(portion, rows);
    shared.portion_ring.release(at);
  }
}

// Calls `visit(page, note)` for each block of each portion. The page is -1 if the table names none.
template <class Shared, class Visit>
FOVEAL_DEVICE void for_each_page(const Selection& selection, Shared& shared, const Visit& visit) {
  const SelectProblem& problem = selection.problem;
  for_each_portion(shared, [&](const Portion& portion, int /*rows*/) {
    const int fewest_keys = portion.key_end(portion.first_row / selection.heads);
    const int plain_end =
        std::min(fewest_keys / kListBlockKeys, blocks_before(fewest_keys) - problem.local_blocks);
    const int end = portion.end;
    // Each lane holds one of the next 32 pages.
    for (int first = portion.begin; first < end; first += tile::kWarpThreads) {
      const int own_page =
          problem.batch.page(portion.request_idx, std::min(first + tile::lane_index(), end - 1));
#pragma unroll 1
      for (int block = first; block < std::min(first + tile::kWarpThreads, end); ++block) {
        const bool plain = block >= problem.init_blocks && block < plain_end;
        visit(arch::shuffle(own_page, block - first), plain ? PageNote::plain : PageNote::edge);
      }
    }
  });
}

}  // namespace foveal::gpu::indexer
