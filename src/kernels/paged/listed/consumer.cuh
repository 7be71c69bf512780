// A consumer warpgroup: every third tile, from its scores to its stored partial results.
//
// It does one thing at a time, and the other two warpgroups fill the gaps. No row depends on the
// others in its tile, so a run's last tile may hold stale queries, and the edges may be in any
// order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/paged/listed/params.h"
#include "kernels/paged/listed/partials.cuh"
#include "kernels/paged/listed/partials.h"
#include "kernels/paged/listed/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/logit_scale.h"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::listed {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const BlockParams& params, Shared& shared, int consumer_warp)
      : params_(params),
        shared_(shared),
        tile_idx_(consumer_warp / tile::kWarpgroupWarps),
        row_(consumer_warp % tile::kWarpgroupWarps * tile::kWarpRows + tile::fragment_row(0)) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      edge_[row] = std::min((row_ + 8 * row) / params.pass.plan.pack_heads, kMaxTileEdges - 1);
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
  using Scores = tile::Accumulator<kListBlockKeys>;
  using Weights = tile::Operand<T, kListBlockKeys>;
  static constexpr int kHeadDim = Shared::kHeadDim;
  static constexpr int kSteps = kListBlockKeys / 16;
  using Result = Partial<kHeadDim>;
  // One fused multiply-add both scales and shifts, but it cancels only to within the shift's
  // rounding. Past this, the scores are scaled first.
  static constexpr float kLargestFusedShift = 4096;

  // A row's weights are 2^(score * slope - shift).
  struct Exponents {
    float slope[tile::kThreadRows];
    float shift[tile::kThreadRows];
  };

  FOVEAL_DEVICE void next_run() {
    block_at_ = block_cursor_.take();
    shared_.block_ring.wait_full(block_at_);
    first_edge_ = shared_.runs[block_at_.slot].first;
    edges_ = tile::uniform(shared_.runs[block_at_.slot].edges);
  }

  FOVEAL_DEVICE void take_tile(int first_partial, int rows) {
    const int slot = tile::uniform(block_at_.slot);
    const BlockScales& k_scales = shared_.scales[slot][Shared::kKeys];
    const BlockScales& v_scales = shared_.scales[slot][Shared::kValues];
    const bool k_varies = k_scales.varies;
    const bool v_varies = v_scales.varies;
    const float k_scale = k_scales.common;
    const float v_scale = v_scales.common;

    const auto at = query_slot(tile_idx_);
    shared_.query_ring.wait_full(at);
    const int visible[] = {shared_.visible[at.slot][edge_[0]], shared_.visible[at.slot][edge_[1]]};
    Scores scores;
    arch::wgmma_fence();
    tile::multiply_transposed(scores, shared_.queries[at.slot],
                              shared_.blocks[slot][Shared::kKeys]);
    arch::wgmma_commit();
    tile::await_product<0>(scores);
    shared_.query_ring.release(at);

    if (k_varies) [[unlikely]] {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        scores.scale_columns(step, k_scales.of_step(step).elements);
      }
    }
    const float slope = prepare(scores, k_scale);
    if (std::min(visible[0], visible[1]) < kListBlockKeys) [[unlikely]] {
      hide(scores, visible);
    }
    const Exponents exponents = find_exponents(scores, slope);
    Weights weights;
    float sums[tile::kThreadRows];
    if (v_varies) [[unlikely]] {
      weigh<true>(weights, sums, scores, exponents, v_scales);
    } else {
      weigh<false>(weights, sums, scores, exponents, v_scales);
    }

    tile::Accumulator<kHeadDim> output;
    tile::pin<0, kSteps>(weights);
    arch::wgmma_fence();
    tile::multiply<0, kSteps>(output, weights, shared_.blocks[slot][Shared::kValues], false);
    arch::wgmma_commit();
    tile::await_product<0>(output);

    Result results[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float sum = tile::sum_over_lanes<tile::kRowLanes>(sums[row]);
      results[row].round(output, row, sum == 0 ? 0 : arch::reciprocal(sum) * v_scale,
                         exponents.shift[row] + arch::log2(sum));
    }
    // The thread's second row has the same place in the next group.
    const unsigned partial = first_partial + row_;
    auto* const group =
        static_cast<typename Result::Group*>(params_.pass.partials) + partial / kGroupRows;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (row_ + 8 * row < rows) results[row].store(group[row], partial % kGroupRows);
    }
  }

  // Applies the cap, and returns the positive factor that turns the scores into logits in base 2.
  FOVEAL_DEVICE float prepare(Scores& scores, float k_scale) const {
    const tile::LogitScale& scale = params_.scale;
    if (scale.capped()) {
      scores.update(tile::Softcap{scale.inner * k_scale});
      return scale.outer_log2;
    }
    if (scale.outer <= 0) [[unlikely]] {
      scores.update([&](float score) { return arch::rounded_product(score, scale.outer); });
      return kLog2E * k_scale;
    }
    return scale.outer_log2 * k_scale;
  }

  FOVEAL_DEVICE static void hide(Scores& scores, const int (&visible)[tile::kThreadRows]) {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int end = visible[row] - tile::fragment_column();
#pragma unroll
      for (int i = 0; i < 2 * Scores::kGroups; ++i) {
        if (i / 2 * 8 + i % 2 >= end) scores.at(row, i / 2, i % 2) = -kInfinity;
      }
    }
  }

  FOVEAL_DEVICE static Exponents find_exponents(Scores& scores, float slope) {
    Exponents found{{slope, slope}, {}};
    bool huge[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float maximum = arch::rounded_product(scores.row_max(row), slope);
      found.shift[row] = maximum == -kInfinity ? 0 : maximum;
      huge[row] = arch::abs(found.shift[row]) > kLargestFusedShift;
    }
    if (arch::any_lane(huge[0] || huge[1])) [[unlikely]] {
      scores.scale_rows({huge[0] ? slope : 1, huge[1] ? slope : 1});
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) found.slope[row] = huge[row] ? 1 : slope;
    }
    return found;
  }

  // The sums are over this thread's columns, and leave out the values' scales.
  template <bool ScalesVary>
  FOVEAL_DEVICE static void weigh(Weights& weights, float (&sums)[tile::kThreadRows],
                                  const Scores& scores, const Exponents& exponents,
                                  const BlockScales& v_scales) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto factors =
          ScalesVary ? v_scales.of_step(step) : tile::Vector<float, 4>{{1, 1, 1, 1}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2;
        const int group = 2 * step + i / 2;
        const auto weight = [&](int side) {
          return arch::exp2(
              arch::fma(scores.at(row, group, side), exponents.slope[row], -exponents.shift[row]));
        };
        const float left = weight(0);
        const float right = weight(1);
        sums[row] = (group == 0 ? left : sums[row] + left) + right;
        weights.set(row, group, left * factors.elements[i / 2 * 2],
                    right * factors.elements[i / 2 * 2 + 1]);
      }
    }
  }

  const BlockParams& params_;
  Shared& shared_;
  unsigned tile_idx_;                 // among the thread block's tiles
  int row_;                           // of a tile: the first of this thread's two
  int edge_[tile::kThreadRows] = {};  // of a tile, for those rows

  tile::RingCursor<kBlockSlots> block_cursor_;
  tile::RingCursor<kBlockSlots> block_at_;
  int first_edge_ = 0;  // of the present run
  int edges_ = 0;
};

}  // namespace foveal::gpu::paged::listed
