// A consumer warpgroup: every third tile, from its scores to its stored partial results.
//
// It does one thing at a time, and the other two warpgroups fill the gaps. No row depends on the
// others in its tile, so a run's last tile may hold stale queries, and the edges may be in any
// order.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/block_softmax.cuh"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/sm90/storage.cuh"
#include "kernels/paged/topk_prefill/store_partials.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm90 {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const BlockParams& params, Shared& shared, int consumer_warp)
      : params_(params),
        shared_(shared),
        tile_idx_(consumer_warp / tile::kWarpgroupWarps),
        first_row_(consumer_warp % tile::kWarpgroupWarps * tile::kWarpRows) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      edge_[row] = std::min((first_row_ + tile::fragment_row(row)) / params.pass.plan.pack_heads,
                            kMaxTileEdges - 1);
    }
  }

  FOVEAL_DEVICE void run() {
    const int heads = params_.pass.plan.pack_heads.value();
    const int tile_edges = params_.tile_edges.value();
    unsigned first_tile = 0;
    for (next_run(); edges_ > 0; next_run()) {
      const unsigned end_tile = first_tile + (edges_ + tile_edges - 1) / params_.tile_edges;
      for (; tile_idx_ < end_tile; tile_idx_ += kConsumers) {
        const int done = static_cast<int>(tile_idx_ - first_tile) * tile_edges;
        take_tile((first_edge_ + done) * heads, std::min(edges_ - done, tile_edges) * heads);
      }
      first_tile = end_tile;
      shared_.block_ring.release(block_at_);
    }
  }

 private:
  using T = typename Shared::Element;
  using Weights = tile::Operand<T, kListBlockKeys>;
  static constexpr int kHeadDim = Shared::kHeadDim;
  static constexpr int kSteps = kListBlockKeys / 16;

  FOVEAL_DEVICE void next_run() {
    block_at_ = block_cursor_.take();
    shared_.block_ring.wait_full(block_at_);
    first_edge_ = shared_.runs[block_at_.slot].first;
    edges_ = tile::uniform(shared_.runs[block_at_.slot].edges);
  }

  FOVEAL_DEVICE void take_tile(int first_partial, int rows) {
    const int slot = tile::uniform(block_at_.slot);
    BlockSoftmax softmax(shared_.scales[slot][Shared::kKeys],
                         shared_.scales[slot][Shared::kValues]);

    const auto at = query_slot(tile_idx_);
    shared_.query_ring.wait_full(at);
    const int visible[] = {shared_.visible[at.slot][edge_[0]], shared_.visible[at.slot][edge_[1]]};
    BlockScores scores;
    arch::wgmma_fence();
    tile::multiply_transposed(scores, shared_.queries[at.slot],
                              shared_.blocks[slot][Shared::kKeys]);
    arch::wgmma_commit();
    tile::await_product<0>(scores);
    shared_.query_ring.release(at);

    Weights weights;
    softmax.weigh(weights, scores, params_.scale, [&] { hide_later_keys(scores, visible); });

    tile::Accumulator<kHeadDim> output;
    tile::pin<0, kSteps>(weights);
    arch::wgmma_fence();
    tile::multiply<0, kSteps>(output, weights, shared_.blocks[slot][Shared::kValues], false);
    arch::wgmma_commit();
    tile::await_product<0>(output);

    const int first = first_partial + first_row_;
    store_partials<T, kHeadDim, 1>(&softmax, &output, params_.pass.partials, first,
                                   first_partial + rows);
  }

  const BlockParams& params_;
  Shared& shared_;
  unsigned tile_idx_;                 // among the thread block's tiles
  int first_row_;                     // of a tile, for this warp
  int edge_[tile::kThreadRows] = {};  // of a tile, for this thread's rows

  tile::RingCursor<kBlockSlots> block_cursor_;
  tile::RingCursor<kBlockSlots> block_at_;
  int first_edge_ = 0;  // of the present run
  int edges_ = 0;
};

}  // namespace foveal::gpu::paged::topk_prefill::sm90
