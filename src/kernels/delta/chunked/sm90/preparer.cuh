// A preparing warp: loads every eighth chunk, does all that does not depend on the state, and sends
// out the output that it finds in the slot.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/chunked/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

template <class Shared>
class Preparer {
 public:
  FOVEAL_DEVICE Preparer(const MappedParams& params, Shared& shared, const Item& item)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        item_(item),
        key_head_(problem_.key_head(item.head)),
        preparation_(problem_, shared, item) {}

  // The last laps only send output.
  FOVEAL_DEVICE void run(int warp) {
    for (int chunk = warp; chunk < item_.chunks() + kSlots; chunk += kPreparingWarps) {
      const tile::RingCursor<kSlots> at{chunk % kSlots, chunk / kSlots % 2};
      const bool loads = chunk < item_.chunks();
      shared_.ring.wait_empty(at);
      if (arch::elect_one()) {
        if (loads) load_keys(at.slot, item_.chunk(chunk));
        if (chunk >= kSlots && item_.has_output) send_output(at.slot, item_.chunk(chunk - kSlots));
      }
      if (loads) prepare(at, item_.chunk(chunk));
    }
    arch::wait_for_store_sources();
  }

 private:
  static constexpr int kPanelColumns = tile::kPanelBytes / 2;

  [[nodiscard]] FOVEAL_DEVICE arch::BoxOrigin origin(TokenRange tokens, int head,
                                                     int channel) const {
    return {{channel, head, kChunkTokens - tokens.count, tokens.first + tokens.count,
             problem_.batch_of(item_.sequence)}};
  }

  FOVEAL_DEVICE void send_output(int slot, TokenRange tokens) const {
#pragma unroll 1
    for (int panel = 0; panel < item_.state_warpgroups(); ++panel) {
      arch::store_box(params_.out_map,
                      origin(tokens, item_.head, item_.first_value + panel * kPanelColumns),
                      shared_.tiles[slot].values.panel_row(panel, 0));
    }
    arch::commit_stores();
  }

  // A box must not be empty, so a panel past the last channel repeats the first. Only fp32 gates
  // have such panels, and what they decay is zero.
  template <class Tile>
  FOVEAL_DEVICE void load_tile(Tile& target, int row, const arch::TensorMap& map,
                               arch::BoxOrigin at, arch::Barrier& landed) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int channel = panel * Tile::kPanelColumns;
      at.at[0] = channel < problem_.key_dim ? channel : 0;
      arch::load_box(target.panel_row(panel, row), map, at, landed);
    }
  }

  // And the gates and queries: all that preparing needs.
  FOVEAL_DEVICE void load_keys(int slot, TokenRange tokens) const {
    auto& tiles = shared_.tiles[slot];
    arch::Barrier& landed = shared_.landed[slot];
    const arch::BoxOrigin keys = origin(tokens, key_head_, 0);
    int narrow_tiles = item_.has_output ? 2 : 1;
    if constexpr (Shared::kPerChannel) {
      const bool wide = problem_.g.dtype == DType::float32;
      narrow_tiles += wide ? 2 : 1;
      if (wide) {
        load_tile(tiles.wide_gates, 0, params_.gate_map, origin(tokens, item_.head, 0), landed);
      } else {
        load_tile(tiles.end_keys[0], 0, params_.gate_map, origin(tokens, item_.head, 0), landed);
      }
      load_tile(tiles.readers, kChunkTokens, params_.k_map, keys, landed);
    } else {
      load_tile(tiles.end_keys[0], 0, params_.k_map, keys, landed);
    }
    if (item_.has_output) load_tile(tiles.readers, 0, params_.q_map, keys, landed);
    arch::arrive_expecting(landed, narrow_tiles * sizeof(tiles.end_keys[0]));
  }

  [[nodiscard]] FOVEAL_DEVICE int value_panels() const {
    return item_.finds_transition ? 0 : item_.state_warpgroups();
  }

  // Only the state warps wait for these.
  FOVEAL_DEVICE void load_values(int slot, TokenRange tokens) const {
    arch::wait_for_store_sources();
#pragma unroll 1
    for (int panel = 0; panel < value_panels(); ++panel) {
      arch::load_box(shared_.tiles[slot].values.panel_row(panel, 0), params_.v_map,
                     origin(tokens, item_.head, item_.first_value + panel * kPanelColumns),
                     shared_.ring.full[slot]);
    }
  }

  FOVEAL_DEVICE void prepare(tile::RingCursor<kSlots> at, TokenRange tokens) const {
    const TokenNumbers numbers = preparation_.load_numbers(tokens);
    arch::wait(shared_.landed[at.slot], at.lap_parity);
    if (arch::elect_one()) load_values(at.slot, tokens);
    preparation_.prepare(at.slot, tokens.count, numbers);

    arch::fence_async_proxy();
    arch::sync_warp();
    if (tile::lane_index() == 0) {
      arch::arrive_expecting(shared_.ring.full[at.slot],
                             value_panels() * kChunkTokens * tile::kPanelBytes);
    }
  }

  const MappedParams& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
  const Item& item_;
  int key_head_;
  Preparation<Shared> preparation_;
};

}  // namespace foveal::gpu::delta::chunked::sm90
