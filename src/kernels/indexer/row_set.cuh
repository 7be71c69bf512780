#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/block_scores.h"
#include "core/paged_problem.h"
#include "kernels/indexer/candidate.cuh"
#include "kernels/indexer/params.h"
#include "kernels/indexer/row_scores.cuh"
#include "kernels/indexer/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/operands.cuh"

namespace foveal::gpu::indexer {

// 16 rows of a portion, in a consumer warp: their queries, and their best blocks so far.
template <class T, int HeadDim>
struct RowSet {
  tile::Operand<T, HeadDim> queries;
  RunningList list;
  int key_end;              // of this lane's own row
  std::int64_t row_offset;  // of its scores

  // `first_place` is that of the first row in the tile.
  FOVEAL_DEVICE void begin(const Selection& selection, const Portion& portion, int first_place) {
    const Rows& q = selection.problem.q;
#pragma unroll
    for (int half = 0; half < tile::kThreadRows; ++half) {
      const Row row = row_at(selection, portion, first_place + tile::fragment_row(half));
      tile::load_row(queries, half,
                     static_cast<const T*>(q.data) + q.strides.offset(0, row.token, row.head),
                     row.live ? selection.problem.head_dim : 0);
    }
    const Row row = row_at(selection, portion, first_place + own_row());
    key_end = row.live ? portion.key_end(row.token) : 0;
    row_offset = selection.score_offset(row.token, row.head);
    list = {};
  }

  [[nodiscard]] FOVEAL_DEVICE int visible() const { return blocks_before(key_end); }

  // How many of a block's keys this lane's own row sees, or more if it sees them all.
  [[nodiscard]] FOVEAL_DEVICE int keys_in(int block, PageNote note) const {
    return note == PageNote::absent ? 0 : key_end - block * kListBlockKeys;
  }

  // Offers a block to the list, or if there are no lists hands its score to `store`.
  template <class Store>
  FOVEAL_DEVICE void record(const Selection& selection, const LaneMaxima& maxima, int block,
                            bool at_edge, const Store& store) {
    float score = maxima.of_own_row();
    if (at_edge && (selection.keeps_lists() || selection.problem.stores_forced_scores)) {
      score = forced_score(selection.problem, score, block, visible());
    }
    if (selection.keeps_lists()) {
      list.offer(block < visible() ? rank_of(score) : 0, block);
    } else {
      store(score);
    }
  }

  FOVEAL_DEVICE void end(const Selection& selection, const Portion& portion,
                         int first_place) const {
    const int place = first_place + own_row();
    if (!selection.keeps_lists() || place >= portion.rows) return;
    list.store(selection.lists.lists[portion.first_list + place]);
    if (portion.later.first >= 0 && is_first_owner()) {
      selection.lists.later[portion.first_row + place] = {portion.later.first + place,
                                                          portion.later.count};
    }
  }

 private:
  struct Row {
    int token;
    int head;
    bool live;
  };

  FOVEAL_DEVICE static Row row_at(const Selection& selection, const Portion& portion, int place) {
    const int row = portion.first_row + std::min(place, portion.rows - 1);
    return {row / selection.heads, row % selection.heads, place < portion.rows};
  }
};

}  // namespace foveal::gpu::indexer
