// A preparing warp: loads its share of the chunks, does all that does not depend on the state, and
// sends out the output that it finds in the slot.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/inputs.cuh"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/chunked/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

// Whether the last panel of q and k lies past the head. It is then zeroed once, and never loaded.
template <class Shared>
FOVEAL_DEVICE bool has_empty_panel(const DeltaProblem& problem) {
  return Shared::kKeyDim > 2 * kPanelColumns && problem.key_dim <= Shared::kKeyDim - kPanelColumns;
}

template <class Shared, Use For>
class Preparer {
 public:
  FOVEAL_DEVICE Preparer(const MappedParams& params, Shared& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        facts_(shared.run),
        preparation_(params, shared) {}

  FOVEAL_DEVICE void run(int warp, bool sends) {
    if (warp >= kFirstLoads && warp < chunks()) arch::wait(shared_.started[warp - kFirstLoads], 0);
    // The last laps only send output.
#pragma unroll 1
    for (int step = warp; step < chunks() + (sends ? kSlots : 0); step += kWarps) {
      const auto laps = static_cast<int>(static_cast<unsigned>(step) / kSlots);
      const tile::RingCursor<kSlots> at{step - laps * kSlots, laps & 1};
      const bool loads = step < chunks();
      shared_.ring.wait_empty(at);
      if (arch::elect_one()) {
        if (loads) load_keys(at.slot, tokens_at(step));
        if (sends && step >= kSlots) send_output(at.slot, tokens_at(step - kSlots));
      }
      if (loads) prepare(at, step);
    }
    arch::wait_for_store_sources();
  }

 private:
  static constexpr int kSlots = Shared::kSlots;
  static constexpr int kWarps = Shared::kPreparingWarps;
  static constexpr int kFirstLoads = 3;  // that are on their way at once
  static constexpr int kBoxBytes = kChunkTokens * tile::kPanelBytes;

  [[nodiscard]] FOVEAL_DEVICE int chunks() const { return preparation_.run().chunks(); }

  [[nodiscard]] FOVEAL_DEVICE TokenRange tokens_at(int step) const {
    return preparation_.run().tokens_at(step);
  }

  [[nodiscard]] FOVEAL_DEVICE arch::BoxOrigin origin(TokenRange tokens, int head,
                                                     int channel) const {
    return {
        {channel, head, kChunkTokens - tokens.count, tokens.first + tokens.count, facts_.batch}};
  }

  [[nodiscard]] FOVEAL_DEVICE int value_panels() const {
    return ceil_div(facts_.values, int{kPanelColumns});
  }

  FOVEAL_DEVICE void send_output(int slot, TokenRange tokens) const {
#pragma unroll
    for (int panel = 0; panel < kBlockValues / kPanelColumns; ++panel) {
      if (panel >= value_panels()) break;
      arch::store_box(params_.out_map,
                      origin(tokens, facts_.head, facts_.first_row + panel * kPanelColumns),
                      shared_.tiles[slot].values.panel_row(panel, 0));
    }
    arch::commit_stores();
  }

  // A box must not be empty, so a panel of gates past the last channel repeats the first. What it
  // decays is zero. Returns the number of boxes.
  template <class Tile>
  FOVEAL_DEVICE int load_tile(Tile& target, int row, const arch::TensorMap& map, arch::BoxOrigin at,
                              arch::Barrier& landed, bool skips_last = false) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      if (skips_last && panel == Tile::kPanels - 1) return panel;
      const int channel = panel * Tile::kPanelColumns;
      at.at[0] = channel < problem_.key_dim ? channel : 0;
      arch::load_box(target.panel_row(panel, row), map, at, landed);
    }
    return Tile::kPanels;
  }

  // And the gates and queries: all that preparing needs. Prefetching them into L2 measured slower.
  FOVEAL_DEVICE void load_keys(int slot, TokenRange tokens) const {
    auto& tiles = shared_.tiles[slot];
    arch::Barrier& landed = shared_.landed[slot];
    int boxes = 0;
    if constexpr (Shared::kPerChannel) {
      const arch::BoxOrigin gates = origin(tokens, facts_.head, 0);
      boxes = problem_.g.dtype == DType::float32
                  ? load_tile(tiles.wide_gates, 0, params_.gate_map, gates, landed)
                  : load_tile(tiles.end_keys[0], 0, params_.gate_map, gates, landed);
    }
    const arch::BoxOrigin keys = origin(tokens, facts_.key_head, 0);
    const bool skips_last = has_empty_panel<Shared>(problem_);
    boxes += load_tile(tiles.readers, kKeyRow, params_.k_map, keys, landed, skips_last);
    if constexpr (For != Use::map)
      boxes += load_tile(tiles.readers, kQueryRow, params_.q_map, keys, landed, skips_last);
    arch::arrive_expecting(landed, boxes * kBoxBytes);
  }

  // Only the state warps wait for these.
  FOVEAL_DEVICE void load_values(int slot, TokenRange tokens) const {
    arch::wait_for_store_sources();
#pragma unroll
    for (int panel = 0; panel < kBlockValues / kPanelColumns; ++panel) {
      if (panel >= value_panels()) break;
      arch::load_box(shared_.tiles[slot].values.panel_row(panel, 0), params_.v_map,
                     origin(tokens, facts_.head, facts_.first_row + panel * kPanelColumns),
                     shared_.ring.full[slot]);
    }
  }

  FOVEAL_DEVICE void prepare(tile::RingCursor<kSlots> at, int step) {
    const TokenNumbers numbers = preparation_.load_numbers(step);
    arch::wait(shared_.landed[at.slot], at.lap_parity);
    if (arch::elect_one()) {
      if (step < kWarps) arch::arrive(shared_.started[step]);
      load_values(at.slot, tokens_at(step));
    }
    preparation_.prepare(at.slot, step, numbers);

    arch::fence_async_proxy();
    arch::sync_warp();
    if (arch::elect_one())
      arch::arrive_expecting(shared_.ring.full[at.slot], value_panels() * kBoxBytes);
  }

  const MappedParams& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
  const RunFacts& facts_;
  Preparation<Shared, For> preparation_;
};

}  // namespace foveal::gpu::delta::chunked::sm90
