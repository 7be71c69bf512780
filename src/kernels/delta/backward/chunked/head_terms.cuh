// d_q, d_k and d_g when a head's channels share one decay (Gated DeltaNet). kernel.cuh has the
// formulas. The pairs already carry their decay, so the products are plain ones.
//
// A gate's gradient is the sum of the paths that cross it. Those between two tokens are counted
// where they end, less where they start, which gives each token's net paths. Both counts multiply
// the very same rounded numbers, so the paths that do not cross cancel to the precision of fp32. A
// token's final paths go to E.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/backward/chunked/value_products.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

template <class Shared>
class HeadTerms {
 public:
  FOVEAL_DEVICE HeadTerms(const GradientParams& /*params*/, Shared& shared, const Seat& seat)
      : shared_(shared), seat_(seat) {}

  // d_q and d_k take the place of the products' reads.
  FOVEAL_DEVICE void add(StateProducts& products, Course course) {
    auto& tiles = shared_.panels.keys.inputs;
    const PackedSlab inputs[2]{seat_.load(tiles[kByQuery], seat_.half),
                               seat_.load(tiles[kByKey], seat_.half)};
    auto& [d_queries, d_keys] = products.reads;
    const auto& [queries, keys] = inputs;
    if (seat_.half == 0) total_ = paths_through(products.passing);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      scale_group(d_queries, group, shared_.start_scales[kByQuery], seat_);
      scale_group(d_keys, group, shared_.start_scales[kByKey], seat_);
      scale_group(products.writes, group, shared_.end_scales, seat_);
    }
    TokenDots final_paths;
    final_paths.add(keys, products.writes);
    publish_sum(shared_.paths[1], final_paths.over_channels(seat_.lane), course.part, seat_);

    add_reads(products.reads, keys);
    TokenDots net_paths;
    net_paths.add(queries, d_queries);
    net_paths.add(keys, d_keys);
#pragma unroll
    for (int i = 0; i < Slab::kValues; ++i) {
      const float own = seat_.of_group(shared_.own_scores, i / 4).elements[i % 2];
      d_queries.values[i] = arch::fma(own, keys.at(i / 2 % 2, i / 4, i % 2), d_queries.values[i]);
      d_keys.values[i] = arch::fma(own, queries.at(i / 2 % 2, i / 4, i % 2), d_keys.values[i]) +
                         products.writes.values[i];
    }

    const Slab written = writes_to(inputs);
    net_paths.add(keys, written, -1);
    publish_sum(shared_.paths[0], net_paths.over_channels(seat_.lane), course.part, seat_);
#pragma unroll
    for (int i = 0; i < Slab::kValues; ++i) d_keys.values[i] += written.values[i];
  }

  // After a barrier. Returns the warp's sum of the paths from S to E.
  FOVEAL_DEVICE float finish(const Place& /*place*/, Course course, TokenSums& sums) {
    const int token = kHalfTokens * seat_.half + seat_.lane;
    if (course.is_last_part && seat_.column < 2) {
      (seat_.column == 0 ? sums.net_paths : sums.final_paths)[token] =
          sum_over_warps(shared_.paths[seat_.column], token);
    }
    return total_;
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE float paths_through(const float (&passing)[2]) const {
    const float own = passing[0] + passing[1];
    return tile::sum_over_lanes<tile::kWarpThreads>(seat_.lane % tile::kRowLanes == 0 ? own : 0) *
           arch::exp2(shared_.exponents.at(kTokens - 1));
  }

  [[nodiscard]] FOVEAL_DEVICE PackedSlab other_half(int reader) const {
    return seat_.load(shared_.panels.keys.inputs[reader], 1 - seat_.half);
  }

  // Calls `visit(later_block, earlier_block, square)` for the squares within this half, or across.
  template <bool Across, class Visit>
  FOVEAL_DEVICE void for_each_square(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kBlocks * kBlocks; ++i) {
      const int later = i % kBlocks;
      const int earlier = i / kBlocks;
      if (Across) visit(later, earlier, square_across(later, earlier));
      if (!Across && earlier <= later)
        visit(later, earlier, square_within(seat_.half, later, earlier));
    }
  }

  // The pairs in which this half's tokens are the later ones.
  FOVEAL_DEVICE void add_reads(Slab (&reads)[2], const PackedSlab& own_keys) const {
    const auto of = [&](const PackedSlab& keys) {
      return [&](int later, int earlier, int square) {
#pragma unroll
        for (int reader = 0; reader < 2; ++reader) {
          add_product<Form::transposed>(reads[reader].values + 8 * later, keys.steps[earlier],
                                        shared_.pairs[reader][square], seat_.lane);
        }
      };
    };
    for_each_square<false>(of(own_keys));
    if (seat_.half > 0) for_each_square<true>(of(other_half(kByKey)));
  }

  // And those in which they are the earlier ones.
  [[nodiscard]] FOVEAL_DEVICE Slab writes_to(const PackedSlab (&own_readers)[2]) const {
    Slab written{};
    const auto to = [&](const PackedSlab& readers, int reader) {
      return [&, reader](int later, int earlier, int square) {
        add_product<Form::plain>(written.values + 8 * earlier, readers.steps[later],
                                 shared_.pairs[reader][square], seat_.lane);
      };
    };
#pragma unroll
    for (int reader = 0; reader < 2; ++reader) {
      if (seat_.half == 0) for_each_square<true>(to(other_half(reader), reader));
      for_each_square<false>(to(own_readers[reader], reader));
    }
    return written;
  }

  Shared& shared_;
  const Seat& seat_;
  float total_ = 0;
};

}  // namespace foveal::gpu::delta::backward::chunked
