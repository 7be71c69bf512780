// A consumer warpgroup: 64 rows of each piece, with their queries in registers.
//
// It does one thing at a time. While it reduces one page's products, the others use the tensor
// cores.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/arithmetic.h"
#include "core/block_scores.h"
#include "core/paged_problem.h"
#include "kernels/paged/select/candidate.cuh"
#include "kernels/paged/select/params.h"
#include "kernels/paged/select/row_scores.cuh"
#include "kernels/paged/select/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/turns.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::select {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const ScoreParams& params, Shared& shared, int consumer_warp)
      : selection_(params.selection),
        shared_(shared),
        warp_(consumer_warp),
        turns_(warp_ / tile::kWarpgroupWarps, params.warpgroups > 1) {}

  FOVEAL_DEVICE void run() {
    tile::RingCursor<Shared::kPieceSlots> piece_cursor;
    while (true) {
      const auto at = piece_cursor.take();
      shared_.piece_ring.wait_full(at);
      const Piece& piece = shared_.pieces[at.slot];
      const int rows = tile::uniform(piece.rows);
      if (rows == 0) return;
      if (warp_ / tile::kWarpgroupWarps * tile::kWarpgroupRows < rows) {
        score_piece(piece);
      } else {
        skip_pages(tile::uniform(piece.end - piece.begin));
      }
      shared_.piece_ring.release(at);
    }
  }

 private:
  using T = typename Shared::Element;
  using Products = tile::Accumulator<kListBlockKeys>;

  struct Row {
    int place;  // in the tile
    int token;
    int head;
    bool live;
  };

  [[nodiscard]] FOVEAL_DEVICE Row row_at(const Piece& piece, int warp_row) const {
    const int place = warp_ * tile::kWarpRows + warp_row;
    const int row = piece.first_row + std::min(place, piece.rows - 1);
    return {place, row / selection_.heads, row % selection_.heads, place < piece.rows};
  }

  [[nodiscard]] FOVEAL_DEVICE int visible() const { return blocks_before(key_end_); }

  FOVEAL_DEVICE void skip_pages(int count) {
#pragma unroll 1
    for (int done = 0; done < count; ++done) {
      const auto at = cursor_.take();
      shared_.page_ring.wait_full(at);
      turns_.await();
      turns_.pass();
      shared_.page_ring.release(at);
    }
  }

  FOVEAL_DEVICE void score_piece(const Piece& piece) {
    load_queries(piece);
    const Row row = row_at(piece, own_row());
    key_end_ = row.live ? piece.key_end(row.token) : 0;
    row_offset_ = selection_.score_offset(row.token, row.head);
    RunningList list;
    const int begin = tile::uniform(piece.begin);
    const int end = tile::uniform(piece.end);
#pragma unroll 1
    for (int block = begin; block < end; ++block) {
      Products products;
      const PageNote note = multiply(products);
      const bool at_edge = arch::any_lane(note != PageNote::plain);
      if (at_edge) [[unlikely]]
        hide(products, note == PageNote::absent ? 0 : key_end_ - block * kListBlockKeys);
      float score = own_row_max(products);
      if (at_edge && (selection_.keeps_lists() || selection_.problem.stores_forced_scores)) {
        score = forced_score(selection_.problem, score, block, visible());
      }
      if (selection_.keeps_lists()) {
        list.offer(block < visible() ? rank_of(score) : 0, block);
      } else {
        stage(score, block, (block - begin) & (StagedScores::kBlocks - 1), block + 1 == end);
      }
    }
    if (selection_.keeps_lists()) store(piece, row, list);
  }

  FOVEAL_DEVICE void load_queries(const Piece& piece) {
    const Rows& q = selection_.problem.q;
#pragma unroll
    for (int half = 0; half < tile::kThreadRows; ++half) {
      const Row row = row_at(piece, tile::fragment_row(half));
      tile::load_row(queries_, half,
                     static_cast<const T*>(q.data) + q.strides.offset(0, row.token, row.head),
                     row.live ? selection_.problem.head_dim : 0);
    }
  }

  FOVEAL_DEVICE PageNote multiply(Products& products) {
    const auto at = cursor_.take();
    const auto& page = shared_.pages[tile::uniform(at.slot)];
    shared_.page_ring.wait_full(at);
    const PageNote note = shared_.notes[at.slot];
    tile::pin<0, Shared::kHeadDim / 16>(queries_);
    turns_.await();
    arch::wgmma_fence();
    tile::multiply_transposed(products, queries_, page);
    arch::wgmma_commit();
    turns_.pass();
    tile::await_product<0>(products);
    shared_.page_ring.release(at);
    return note;
  }

  // By selection, since the keys that a row cannot see may hold NaN.
  FOVEAL_DEVICE static void hide(Products& products, int own_keys) {
#pragma unroll
    for (int half = 0; half < tile::kThreadRows; ++half) {
      const int columns =
          arch::shuffle(own_keys, first_owner(tile::fragment_row(half))) - tile::fragment_column();
#pragma unroll
      for (int i = 0; i < 2 * Products::kGroups; ++i) {
        if (i / 2 * 8 + i % 2 >= columns) products.at(half, i / 2, i % 2) = -kInfinity;
      }
    }
  }

  FOVEAL_DEVICE void stage(float score, int block, int column, bool last) {
    StagedScores& staged = shared_.staged[warp_];
    if (is_first_owner()) staged.scores[own_row()][column] = score;
    if (column + 1 < StagedScores::kBlocks && !last) return;
    const SelectProblem& problem = selection_.problem;
    store_staged(staged, block - column, problem.scores, problem.score_stride, row_offset_,
                 std::min(visible(), block + 1));
  }

  FOVEAL_DEVICE void store(const Piece& piece, const Row& row, const RunningList& list) const {
    if (!row.live) return;
    list.store(selection_.lists.lists[piece.first_list + row.place]);
    if (piece.later.first >= 0 && is_first_owner()) {
      selection_.lists.later[piece.first_row + row.place] = {piece.later.first + row.place,
                                                             piece.later.count};
    }
  }

  const Selection& selection_;
  Shared& shared_;
  int warp_;
  tile::Turns<Shared::kWarpgroups> turns_;
  tile::RingCursor<Shared::kSlots> cursor_;
  tile::Operand<T, Shared::kHeadDim> queries_{};
  int key_end_ = 0;              // of this lane's own row
  std::int64_t row_offset_ = 0;  // of its scores
};

}  // namespace foveal::gpu::paged::select
