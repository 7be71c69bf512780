// A warp that gathers the queries of every other tile: a copy for each edge and panel.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/share.cuh"
#include "kernels/paged/topk_prefill/sm90/storage.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm90 {

template <class Shared>
class QueryLoader {
 public:
  FOVEAL_DEVICE QueryLoader(const BlockParams& params, const arch::TensorMap& q_map, Shared& shared,
                            const Share& share)
      : params_(params),
        q_map_(q_map),
        shared_(shared),
        share_(share),
        edges_(params.pass.plan.edges + params.pass.plan.edges_before(params.pass.first_pack)) {}

  // A tile's edges are fetched while the one before is posted.
  FOVEAL_DEVICE void run(int loader) {
    run_ = share_.take();
    Tile next = advance(loader);
    for (unsigned tile_idx = loader; next.edges > 0; tile_idx += kQueryLoaders) {
      const Tile now = next;
      next = advance(kQueryLoaders);
      post(now, tile_idx);
    }
  }

 private:
  using QueryTile = typename Shared::QueryTile;

  struct Tile {
    int edges;
    int pack;
    Edge own;  // of this lane
  };

  FOVEAL_DEVICE Tile advance(int tiles) {
    const int tile_edges = params_.tile_edges.value();
    for (; tiles > 0 && run_.edges > 0; --tiles) {
      run_.first += tile_edges;
      run_.edges -= tile_edges;
      if (run_.edges <= 0) run_ = share_.take();
    }
    Tile found{std::min(run_.edges, tile_edges), run_.pack, {0, kListBlockKeys}};
    if (tile::lane_index() < found.edges) found.own = edges_[run_.first + tile::lane_index()];
    if (found.edges > 0) {
      arch::prefetch_global(edges_ + run_.first + kEdgesAhead - tile::lane_index());
    }
    return found;
  }

  FOVEAL_DEVICE void post(const Tile& now, unsigned tile_idx) {
    const auto at = query_slot(tile_idx);
    const int heads = params_.pass.plan.pack_heads.value();
    const int edges = tile::uniform(now.edges);
    const int first_head = tile::uniform(now.pack) * heads;
    arch::Barrier& full = shared_.query_ring.full[at.slot];

    shared_.query_ring.wait_empty(at);
    shared_.visible[at.slot][tile::lane_index()] = static_cast<std::uint8_t>(now.own.visible);
    arch::sync_warp();
    if (arch::elect_one()) {
      arch::arrive_expecting(full, edges * heads * QueryTile::kPanels * tile::kPanelBytes);
    }
#pragma unroll 1
    for (int edge = 0; edge < edges; ++edge) {
      const int token = arch::shuffle(now.own.token, edge);
      if (!arch::elect_one()) continue;
#pragma unroll
      for (int panel = 0; panel < QueryTile::kPanels; ++panel) {
        arch::load_box(shared_.queries[at.slot].panel_row(panel, edge * heads), q_map_,
                       {{panel * QueryTile::kPanelColumns, first_head, token, 0, 0}}, full);
      }
    }
  }

  const BlockParams& params_;
  const arch::TensorMap& q_map_;
  Shared& shared_;
  Share share_;
  const Edge* edges_;
  Run run_{};  // what is left of it, from the latest tile on
};

}  // namespace foveal::gpu::paged::topk_prefill::sm90
