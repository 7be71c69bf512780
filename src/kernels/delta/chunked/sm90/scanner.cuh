// A state warp's step through one chunk, by wgmma. See walk.cuh.
#pragma once

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/sm90/storage.cuh"
#include "kernels/delta/chunked/walk.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

// The state decays while the first products run. CUDA 12.8's ptxas crashes on that.
#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ < 13
inline constexpr bool kDecaysEarly = false;
#else
inline constexpr bool kDecaysEarly = true;
#endif

template <class Shared>
class Scanner {
 public:
  FOVEAL_DEVICE Scanner(Shared& shared, const Item& item, int warp) : shared_(shared), item_(item) {
    const int lane = tile::lane_index();
    auto& values = shared.tiles[0].values;
    const auto own =
        values.chunk(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2) - values.chunk(0, 0);
    values_chunk_ = arch::shuffle(static_cast<int>(own), lane);
    row_lane_ = arch::shuffle(lane % tile::kRowLanes, lane);
  }

  // Everything here has the state's rows as its rows, and tokens or keys as its columns.
  FOVEAL_DEVICE void advance(State<Shared>& state) {
    const auto at = cursor_.take();
    auto& tiles = shared_.tiles[at.slot];
    auto& factors = shared_.factors[at.slot];
    shared_.ring.wait_full(at);
    void* const own_values = tiles.values.chunk(0, 0) + values_chunk_;
    Tokens values{};
    if (!item_.finds_transition) arch::load_transposed_matrices(values.steps[0], own_values);
    tile::convert<T, BFloat16>(values.steps[0]);
    tile::Operand<BFloat16, kKeyDim> rounded_state;
    rounded_state.round(state);
    tile::pin<0, kKeyDim / 16>(rounded_state);
    tile::pin<0, 1>(values);

    tile::Accumulator<2 * kChunkTokens> recalled;  // by the queries, then by -W
    TokenMatrix updates;
    arch::wgmma_fence();
    tile::multiply_transposed(recalled, rounded_state, tiles.readers);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      arch::wgmma<BFloat16, kChunkTokens, arch::Major::mn>(
          updates.values, values.steps[0],
          tile::unswizzled_descriptor(&factors.transform[0][part * kChunkTokens], 128,
                                      sizeof(factors.transform[0])),
          part > 0);
    }
    arch::wgmma_commit();
    if constexpr (kDecaysEarly) decay_state<Shared>(state, factors, row_lane_);
    const Four query_scale = factors.query_scale.by_lane[row_lane_];
    const Four update_scale = factors.update_scale.by_lane[row_lane_];

    tile::await_product<0>(recalled);
    tile::pin(updates);
    if constexpr (!kDecaysEarly) decay_state<Shared>(state, factors, row_lane_);
    TokenMatrix output;
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i) {
      output.values[i] = recalled.values[i];
      updates.values[i] += recalled.values[TokenMatrix::kValues + i];
    }
    output.scale_columns(0, query_scale.elements);
    Tokens reads = rounded(updates);
    if constexpr (!Shared::kPerChannel) updates.scale_columns(0, update_scale.elements);
    Tokens writes = rounded(updates);
    tile::pin(state);
    tile::pin(output);
    tile::pin<0, 1>(reads);
    tile::pin<0, 1>(writes);

    arch::wgmma_fence();
    arch::wgmma<BFloat16, kChunkTokens, arch::Major::k>(
        output.values, reads.steps[0],
        tile::unswizzled_descriptor(&factors.scores, sizeof(factors.scores[0]), 128), true);
    arch::wgmma_commit();
    tile::multiply<0, 1>(state, writes, tiles.end_keys[0], true);
    if constexpr (Shared::kPerChannel) tile::multiply<0, 1>(state, writes, tiles.end_keys[1], true);
    arch::wgmma_commit();

    tile::await_product<1>(output);
    tile::Operand<T, kChunkTokens> rounded_output;
    rounded_output.round(output);
    arch::store_transposed_matrices(own_values, rounded_output.steps[0]);
    arch::fence_async_proxy();
    tile::await_product<0>(state);
    shared_.ring.release(at);
  }

 private:
  using T = typename Shared::Element;
  using Tokens = tile::Operand<BFloat16, kChunkTokens>;
  static constexpr int kKeyDim = Shared::kKeyDim;

  Shared& shared_;
  const Item& item_;
  // Within a slot. A shuffle hides their origin, or ptxas would derive them anew for every chunk,
  // from a special register that is slow to read.
  int values_chunk_;
  int row_lane_;
  tile::RingCursor<kSlots> cursor_;
};

}  // namespace foveal::gpu::delta::chunked::sm90
