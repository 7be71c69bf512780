// A consumer warpgroup: 64 rows of each portion, with their queries in registers.
//
// It does one thing at a time. While it reduces one page's products, the others use the tensor
// cores.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/paged_problem.h"
#include "kernels/indexer/fp8_keys.cuh"
#include "kernels/indexer/params.h"
#include "kernels/indexer/portions.cuh"
#include "kernels/indexer/row_scores.cuh"
#include "kernels/indexer/row_set.cuh"
#include "kernels/indexer/sm90/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/key_scales.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/turns.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::sm90 {

// Writes the staged scores from block `first`, a row's side by side. This lane's row starts
// `own_offset` after `scores`, and stops at block `own_end`.
FOVEAL_DEVICE void store_staged(const StagedScores& staged, int first, float* scores,
                                std::int64_t stride, std::int64_t own_offset, int own_end) {
  constexpr int kRowsAtOnce = tile::kWarpThreads / StagedScores::kBlocks;
  const int lane = tile::lane_index();
  const int column = lane % StagedScores::kBlocks;
  float* const column_scores = scores + (first + column) * stride;
  arch::sync_warp();
#pragma unroll
  for (int done = 0; done < tile::kWarpRows; done += kRowsAtOnce) {
    const int row = done + lane / StagedScores::kBlocks;
    const int owner = first_owner(row);
    float* const target = column_scores + arch::shuffle(own_offset, owner);
    const float score = staged.scores[row][column];
    if (first + column < arch::shuffle(own_end, owner)) *target = score;
  }
  arch::sync_warp();
}

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const ScoreParams& params, Shared& shared, int consumer_warp)
      : selection_(params.selection),
        shared_(shared),
        warp_(consumer_warp),
        turns_(warp_ / tile::kWarpgroupWarps, params.warpgroups > 1) {}

  FOVEAL_DEVICE void run() {
    for_each_portion(shared_, [&](const Portion& portion, int rows) {
      if (warp_ / tile::kWarpgroupWarps * tile::kWarpgroupRows < rows) {
        score_portion(portion);
      } else {
        skip_pages(tile::uniform(portion.end - portion.begin));
      }
    });
  }

 private:
  using T = typename Shared::Element;
  using Products = tile::Accumulator<kListBlockKeys>;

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

  FOVEAL_DEVICE void score_portion(const Portion& portion) {
    rows_.begin(selection_, portion, warp_ * tile::kWarpRows);
    const int begin = tile::uniform(portion.begin);
    const int end = tile::uniform(portion.end);
#pragma unroll 1
    for (int block = begin; block < end; ++block) {
      Products products;
      const PageNote note = multiply(products);
      const bool at_edge = arch::any_lane(note != PageNote::plain);
      if (at_edge) [[unlikely]]
        hide(products, rows_.keys_in(block, note));
      rows_.record(selection_, LaneMaxima::of(products), block, at_edge, [&](float score) {
        stage(score, block, (block - begin) & (StagedScores::kBlocks - 1), block + 1 == end);
      });
    }
    rows_.end(selection_, portion, warp_ * tile::kWarpRows);
  }

  FOVEAL_DEVICE PageNote multiply(Products& products) {
    const auto at = cursor_.take();
    const auto& page = shared_.pages[tile::uniform(at.slot)];
    shared_.page_ring.wait_full(at);
    const PageNote note = shared_.notes[at.slot];
    tile::pin<0, Shared::kHeadDim / 16>(rows_.queries);
    turns_.await();
    arch::wgmma_fence();
    tile::multiply_transposed(products, rows_.queries, page);
    arch::wgmma_commit();
    turns_.pass();
    tile::await_product<0>(products);
    if (selection_.problem.key_scale.data != nullptr) [[unlikely]]
      tile::scale_keys(&products, KeyScales{shared_.scales[at.slot]});
    shared_.page_ring.release(at);
    return note;
  }

  FOVEAL_DEVICE void stage(float score, int block, int column, bool last) {
    StagedScores& staged = shared_.staged[warp_];
    if (is_first_owner()) staged.scores[own_row()][column] = score;
    if (column + 1 < StagedScores::kBlocks && !last) return;
    const SelectProblem& problem = selection_.problem;
    store_staged(staged, block - column, problem.scores, problem.score_stride, rows_.row_offset,
                 std::min(rows_.visible(), block + 1));
  }

  const Selection& selection_;
  Shared& shared_;
  int warp_;
  tile::Turns<Shared::kWarpgroups> turns_;
  tile::RingCursor<Shared::kSlots> cursor_;
  RowSet<T, Shared::kHeadDim> rows_{};
};

}  // namespace foveal::gpu::indexer::sm90
