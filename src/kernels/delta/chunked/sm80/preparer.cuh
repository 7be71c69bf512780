// A preparing warp: loads its share of the chunks into its own slot, and prepares them there.
#pragma once

#include <algorithm>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/inputs.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm80/storage.cuh"
#include "tile/copy_rows.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

template <class Shared, Use For>
class Preparer {
 public:
  FOVEAL_DEVICE Preparer(const Params& params, Shared& shared)
      : problem_(params.problem), shared_(shared), preparation_(params, shared) {}

  FOVEAL_DEVICE void run(int slot) {
    constexpr int kSlots = Shared::kSlots;
    tile::RingCursor<kSlots> at{slot, 0};
    preparation_.prefetch(slot);  // for the values, which the state warps load
#pragma unroll 1
    for (int step = slot; step < preparation_.run().chunks(); step += kSlots, at.lap_parity ^= 1) {
      const TokenNumbers numbers = preparation_.load_numbers(step);
      shared_.ring.wait_empty(at);
      load_tiles(shared_.tiles[slot], preparation_.run().tokens_at(step));
      arch::commit_copies();
      preparation_.prefetch(step + kSlots);
      arch::wait_for_copies<0>();
      arch::sync_warp();
      preparation_.prepare(slot, step, numbers);
      arch::sync_warp();
      if (tile::lane_index() == 0) arch::arrive(shared_.ring.full[slot]);
    }
  }

 private:
  template <class Element, int TileRows>
  FOVEAL_DEVICE void load(tile::SharedTile<Element, TileRows, Shared::kKeyDim>& target,
                          int first_row, Input input, TokenRange tokens) const {
    // A warp copies at most 512 bytes of a row at once.
    constexpr int kWidth = std::min<int>(Shared::kKeyDim, 512 / sizeof(Element));
    using Part = tile::SharedTile<Element, TileRows, kWidth>;
    const InputRows rows = shared_.inputs[input];
    const auto* const source =
        reinterpret_cast<const Element*>(rows.data + tokens.first * rows.token_bytes);
#pragma unroll
    for (int first = 0; first < Shared::kKeyDim; first += kWidth) {
      tile::copy_rows_in_warp<kChunkTokens>(reinterpret_cast<Part*>(&target)[first / kWidth],
                                            first_row, source + first,
                                            rows.token_bytes / static_cast<int>(sizeof(Element)),
                                            tokens.count, problem_.key_dim - first);
    }
  }

  FOVEAL_DEVICE void load_tiles(typename Shared::Tiles& tiles, TokenRange tokens) const {
    if constexpr (Shared::kPerChannel) {
      if (problem_.g.dtype == DType::float32) {
        load(tiles.wide_gates, 0, kGates, tokens);
      } else {
        load(tiles.end_keys[0], 0, kGates, tokens);
      }
    }
    load(tiles.readers, kKeyRow, kKeys, tokens);
    if constexpr (For != Use::map) load(tiles.readers, kQueryRow, kQueries, tokens);
  }

  const DeltaProblem& problem_;
  Shared& shared_;
  Preparation<Shared, For> preparation_;
};

}  // namespace foveal::gpu::delta::chunked::sm80
