// The share of a step's d_q that comes from the keys of a block in a single pass.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/reduce.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/backward/sm80/params.h"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

// It lies in shared memory. Steps take turns at two slots.
template <class T>
class QueryShares {
 public:
  // A key that is not finite becomes zeros: its dS is 0 if no query sees it, and else not finite.
  FOVEAL_DEVICE void keep_keys(const tile::Operand<T, kSinglePassWidth>& keys, int first_key) {
    constexpr std::uint32_t kExponent = std::is_same_v<T, Half> ? 0x7C00U : 0x7F80U;
#pragma unroll
    for (int i = 0; i < kSinglePassWidth / 4; ++i) {
      const std::uint32_t pair = keys.steps[i / 4][i % 4];
      const bool finite = (~pair & kExponent) != 0 && (~pair & kExponent << 16) != 0;
      own_word(keys_, first_key, i, 0) = finite ? pair : 0;
    }
  }

  FOVEAL_DEVICE void leave(const tile::Operand<T, kStepRows>& d_scores, int slot, int first_key) {
#pragma unroll
    for (int i = 0; i < kStepRows / 4; ++i) {
      own_word(d_scores_, first_key, i, slot * kStepRows / 8) = d_scores.steps[i / 4][i % 4];
    }
  }

  // Each warp adds 16 channels. `sums` are those of the step's first query, and no query after the
  // first `queries` has a share.
  FOVEAL_DEVICE void add(int slot, int warp, float* sums, int queries, int channels) {
    const int first_group = warp * Share::kGroups;
    if (8 * first_group >= channels) return;
    Share shares[kBands]{};
    multiply(shares, slot * kStepRows / 8, first_group);
    sums += QuerySums::offset_of(first_group, 0) + tile::lane_index();
#pragma unroll
    for (int run = 0; run < 2 * kBands; ++run) {
      if (run * QuerySums::kRunTokens >= queries) break;
#pragma unroll
      for (int i = 0; i < 2 * Share::kGroups; ++i) {
        const int offset = run * QuerySums::kRunFloats + QuerySums::offset_of(i / 2, i % 2);
        arch::add_float(sums + offset, shares[run / 2].at(run % 2, i / 2, i % 2));
      }
    }
  }

 private:
  static constexpr int kBands = kStepRows / tile::kWarpRows;
  using Share = tile::Accumulator<16>;
  static_assert(kSinglePassThreads / tile::kWarpThreads * 16 == kSinglePassWidth);

  // Word `index` of a fragment of 16 rows.
  template <class Tile>
  FOVEAL_DEVICE static std::uint32_t& own_word(Tile& in, int first_row, int index,
                                               int first_chunk) {
    arch::Bytes16* const chunk = in.chunk(tile::fragment_row(0), first_chunk + index / 2);
    return chunk[(first_row + index % 2 * 8) * tile::kPanelChunks]
        .words[tile::lane_index() % tile::kRowLanes];
  }

  FOVEAL_DEVICE void multiply(Share (&shares)[kBands], int first_chunk, int first_group) {
    const int lane = tile::lane_index();
#pragma unroll
    for (int key = 0; key < kSinglePassKeys; key += 16) {
      const int skipped = key * tile::kPanelChunks;
      std::uint32_t left[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const int chunk = first_chunk + 2 * band + lane / 8 % 2;
        arch::load_transposed_matrices(left[band],
                                       d_scores_.chunk(lane / 16 * 8 + lane % 8, chunk) + skipped);
      }
      std::uint32_t right[4];
      arch::load_transposed_matrices(right,
                                     keys_.chunk(lane % 16, first_group + lane / 16) + skipped);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        arch::mma<T>(&shares[band].values[0], left[band], right[0], right[1]);
        arch::mma<T>(&shares[band].values[4], left[band], right[2], right[3]);
      }
    }
  }

  tile::SharedTile<T, kSinglePassKeys, kSinglePassWidth> keys_;
  tile::SharedTile<T, kSinglePassKeys, 2 * kStepRows> d_scores_;
};

}  // namespace foveal::gpu::backward::sm80
