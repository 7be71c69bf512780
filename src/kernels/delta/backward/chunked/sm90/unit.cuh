// The sums over values, by wgmma. A warpgroup has 64 channels of a half.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/backward/chunked/value_products.cuh"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

template <>
class ValueUnit<true> {
 public:
  FOVEAL_DEVICE static void show_copies() { arch::fence_async_proxy(); }

  template <int Values>
  FOVEAL_DEVICE void start(ValuePanel<Values>& panel, StateProducts& products, Slab& pair_sums) {
    const Seat seat;
    using arch::Major;
    const int first_column = seat.column / tile::kWarpgroupWarps * tile::kWarpgroupWarps;
    tile::pin(reads_);
    tile::pin(products.writes);
    tile::pin(pair_sums);
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Values / kSquareSide; ++step) {
      const auto states = [&](int which) {
        return descriptor(panel.states[0][0][first_column],
                          which * sizeof(panel.states[0]) + step * sizeof(panel.states[0][0]));
      };
      const auto updates = [&](int half) {
        return descriptor(panel.updates[0][kBlocks * half], step * sizeof(panel.updates[0]));
      };
      // A descriptor counts in chunks of 16 bytes.
      const std::uint64_t gradients =
          panel.gradients.column_step(step) + gradient_row(0, seat.half) * tile::kPanelChunks;
      arch::wgmma<BFloat16, 2 * kHalfTokens, Major::mn, Major::k>(reads_.values, states(0),
                                                                  gradients, true);
      arch::wgmma<BFloat16, kHalfTokens, Major::mn, Major::mn>(products.writes.values, states(1),
                                                               updates(seat.half), true);
      arch::wgmma<BFloat16, kHalfTokens, Major::k, Major::mn>(
          pair_sums.values, gradients, updates(PairShare(seat).earlier_half()), true);
    }
    arch::wgmma_commit();
  }

  template <int Values>
  FOVEAL_DEVICE void finish(ValuePanel<Values>& panel, StateProducts& products, Slab& pair_sums) {
    const Seat seat;
    tile::await_product<0>(reads_);
    tile::pin(products.writes);
    tile::pin(pair_sums);
    Passing passing;
#pragma unroll 4
    for (int step = 0; step < Values / kSquareSide; ++step) {
      Fragment states[2];
      passing.add(states, panel, step, seat);
    }
    passing.add_to(products);
  }

  FOVEAL_DEVICE void hand_over(StateProducts& products) const {
#pragma unroll
    for (int i = 0; i < 2 * Slab::kValues; ++i)
      products.reads[i / Slab::kValues].values[i % Slab::kValues] = reads_.values[i];
  }

 private:
  // Of squares side by side, in a product that sums over their rows.
  FOVEAL_DEVICE static std::uint64_t descriptor(const Square& first, int offset_bytes) {
    constexpr int kMatrixBytes = sizeof(Square) / 4;
    return tile::unswizzled_descriptor(&first, kMatrixBytes, 2 * kMatrixBytes, offset_bytes);
  }

  tile::Accumulator<2 * kHalfTokens> reads_{};
};

}  // namespace foveal::gpu::delta::backward::chunked
