// The sums over values, by mma.sync.
#pragma once

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/backward/chunked/value_products.cuh"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragment_place.cuh"

namespace foveal::gpu::delta::backward::chunked {

template <>
class ValueUnit<false> {
 public:
  FOVEAL_DEVICE static void show_copies() {}

  template <int Values>
  FOVEAL_DEVICE void start(ValuePanel<Values>& panel, StateProducts& products, Slab& pair_sums) {
    const Seat seat;
    if (PairShare(seat).present()) add_pairs(panel, pair_sums, seat);
    Passing passing;
#pragma unroll 2
    for (int step = 0; step < Values / kSquareSide; ++step) {
      Fragment states[2];
      passing.add(states, panel, step, seat);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
        for (int reader = 0; reader < 2; ++reader) {
          add_product<Form::transposed>(
              products.reads[reader].values + 8 * block, states[0],
              seat.rows_first.in(panel.gradients, gradient_row(reader, seat.half, block), step));
        }
        add_product<Form::plain>(
            products.writes.values + 8 * block, states[1],
            lane_row(panel.updates[step][kBlocks * seat.half + block], seat.lane));
      }
    }
    passing.add_to(products);
  }

  template <int Values>
  FOVEAL_DEVICE void finish(ValuePanel<Values>& /*panel*/, StateProducts& /*products*/,
                            Slab& /*pair_sums*/) {}

  FOVEAL_DEVICE void hand_over(StateProducts& /*products*/) const {}

 private:
  template <int Values>
  FOVEAL_DEVICE static void add_pairs(ValuePanel<Values>& panel, Slab& pair_sums,
                                      const Seat& seat) {
    const PairShare pairs(seat);
    const auto place = tile::FragmentPlace::columns_first();
    const int first_row = gradient_row(pairs.reader(), seat.half, pairs.later_block());
#pragma unroll 2
    for (int step = 0; step < Values / kSquareSide; ++step) {
      Fragment gradients;
      arch::load_matrices(gradients, place.in(panel.gradients, first_row, step));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        add_product<Form::plain>(
            pair_sums.values + 8 * block, gradients,
            lane_row(panel.updates[step][kBlocks * pairs.earlier_half() + block], seat.lane));
      }
    }
  }
};

}  // namespace foveal::gpu::delta::backward::chunked
