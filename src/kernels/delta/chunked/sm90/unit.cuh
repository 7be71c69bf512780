// A state warp's products, by wgmma. Its values and its output pass through the chunk's slot.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/scanner.cuh"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/chunked/sm90/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

template <class Shared, int RoundedKeys>
class Unit {
 public:
  static constexpr int kRoundedKeys = RoundedKeys;

  template <bool Reverse>
  FOVEAL_DEVICE Unit(const DeltaProblem& /*problem*/, Shared& shared, const Item<Reverse>& item,
                     int warp)
      : has_values_(item.values > 0) {
    const int lane = tile::lane_index();
    auto& values = shared.tiles[0].values;
    const auto own =
        values.chunk(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2) - values.chunk(0, 0);
    values_chunk_ = arch::shuffle(static_cast<int>(own), lane);
  }

  FOVEAL_DEVICE Tokens take_values(typename Shared::Tiles& tiles) const {
    Tokens values{};
    if (Shared::kKeyDim <= kMostPairedKeys || has_values_)
      arch::load_transposed_matrices(values.steps[0], tiles.values.chunk(0, 0) + values_chunk_);
    return values;
  }

  FOVEAL_DEVICE void send_output(typename Shared::Tiles& tiles, const Fragment& words) const {
    arch::store_transposed_matrices(tiles.values.chunk(0, 0) + values_chunk_, words);
    arch::fence_async_proxy();
  }

  // Keeps the compiler from moving work on these registers across a start or a wait.
  template <class... Registers>
  FOVEAL_DEVICE static void hold(Registers&... registers) {
    (pin(registers), ...);
  }

  template <class... Registers>
  FOVEAL_DEVICE static void start(Registers&... registers) {
    hold(registers...);
    arch::wgmma_fence();
  }

  FOVEAL_DEVICE static void commit() { arch::wgmma_commit(); }

  template <int Pending, int Columns>
  FOVEAL_DEVICE static void await(tile::Accumulator<Columns>& result) {
    tile::await_product<Pending>(result);
  }

  // sum = batch * tile^T, over the keys from 16 * first_step, plus the sum over the keys before.
  template <int Columns, class Tile>
  FOVEAL_DEVICE void recall(tile::Accumulator<Columns>& sum,
                            const tile::Operand<BFloat16, RoundedKeys>& batch, const Tile& tile,
                            int first_row, int first_step) const {
#pragma unroll
    for (int step = 0; step < RoundedKeys / 16; ++step) {
      // A descriptor counts in chunks of 16 bytes.
      const std::uint64_t rows =
          tile.column_step(first_step + step) + first_row * tile::kPanelChunks;
      arch::wgmma<BFloat16, Columns, arch::Major::k>(sum.values, batch.steps[step], rows,
                                                     first_step + step > 0);
    }
  }

  template <Form As>
  FOVEAL_DEVICE void mix(TokenMatrix& sum, const Tokens& left, const TokenSquare& right,
                         bool accumulate) const {
    constexpr int kDown = 8 * sizeof(arch::Bytes16);
    constexpr int kAcross = sizeof(right.rows[0]);
    if constexpr (As == Form::plain) {
      arch::wgmma<BFloat16, kChunkTokens, arch::Major::mn>(
          sum.values, left.steps[0], tile::unswizzled_descriptor(&right, kDown, kAcross),
          accumulate);
    } else {
      arch::wgmma<BFloat16, kChunkTokens, arch::Major::k>(
          sum.values, left.steps[0], tile::unswizzled_descriptor(&right, kAcross, kDown),
          accumulate);
    }
  }

  // state += left * the tile's 16 rows from `first_row`
  template <class Tile>
  FOVEAL_DEVICE void update(State<Shared>& state, const Tokens& left, const Tile& tile,
                            int first_row) const {
    arch::wgmma<BFloat16, Shared::kKeyDim, arch::Major::mn>(state.values, left.steps[0],
                                                            tile.row_step(first_row / 16), true);
  }

 private:
  template <int Columns>
  FOVEAL_DEVICE static void pin(tile::Accumulator<Columns>& sum) {
    tile::pin(sum);
  }

  template <int Columns>
  FOVEAL_DEVICE static void pin(tile::Operand<BFloat16, Columns>& operand) {
    tile::pin<0, Columns / 16>(operand);
  }

  bool has_values_;
  // Within a slot. A shuffle hides its origin, or ptxas would derive it anew for every chunk.
  int values_chunk_;
};

}  // namespace foveal::gpu::delta::chunked::sm90
