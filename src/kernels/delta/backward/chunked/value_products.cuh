// The products that sum over values: a warp's slabs of dO S, Z S and U E, its channels' sums of
// S * E, and its share of dO U^T and Z U^T.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::backward::chunked {

// One reader's block of later tokens, from this warp's half, with a half of earlier ones.
class PairShare {
 public:
  // The earlier half has no pairs with the later, so these warps are free for other work.
  static constexpr int kFirstFreeWarp = kHalfWarps / 2;

  FOVEAL_DEVICE explicit PairShare(const Seat& seat) : seat_(seat) {}

  [[nodiscard]] FOVEAL_DEVICE bool present() const { return earlier_half() <= seat_.half; }

  template <int Values>
  FOVEAL_DEVICE void add(ValuePanel<Values>& panel) {
    const auto place = tile::FragmentPlace::columns_first();
#pragma unroll 2
    for (int step = 0; step < Values / kSquareSide; ++step) {
      Fragment gradients;
      arch::load_matrices(gradients, place.in(panel.gradients[reader()], first_token(), step));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        add_product<Form::plain>(
            squares_[block].values, gradients,
            lane_row(panel.updates[step][kBlocks * earlier_half() + block], seat_.lane));
      }
    }
  }

  // Makes dP and dB of the products. With a decay per head they get D too, and lose the diagonal.
  template <class Shared>
  FOVEAL_DEVICE void publish(Shared& shared, TokenSums& sums) {
    const bool across = earlier_half() < seat_.half;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int token = first_token() + 8 * row + seat_.lane / tile::kRowLanes;
      const float scale = shared.scales[reader()].at(token);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        squares_[block].update_row(row, [&](float pair) { return pair * scale; });
      if (!across) publish_diagonal(shared, sums, row, token);
      if constexpr (!Shared::kPerChannel) decay(shared.exponents, row, token);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (!across && block > later_block()) continue;
      const int index = across ? square_across(later_block(), block)
                               : square_within(seat_.half, later_block(), block);
      store_square(shared.pairs[reader()][index], rounded(squares_[block]).steps[0], seat_.lane);
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int later_block() const { return seat_.column % 2; }
  [[nodiscard]] FOVEAL_DEVICE int reader() const { return seat_.column / 2 % 2; }
  [[nodiscard]] FOVEAL_DEVICE int earlier_half() const { return seat_.column / kFirstFreeWarp; }

  [[nodiscard]] FOVEAL_DEVICE int first_token() const {
    return kHalfTokens * seat_.half + kSquareSide * later_block();
  }

  template <class Shared>
  FOVEAL_DEVICE void publish_diagonal(Shared& shared, TokenSums& sums, int row, int token) const {
    const auto of = [&](const TokenMatrix& square) {
      return token % 2 == 0 ? square.at(row, row, 0) : square.at(row, row, 1);
    };
    const float own = later_block() == 0 ? of(squares_[0]) : of(squares_[1]);
    if (seat_.lane / 8 != seat_.lane % tile::kRowLanes) return;
    if (reader() == kByKey) {
      sums.diagonal[token] = own;
    } else if constexpr (!Shared::kPerChannel) {
      shared.own_scores.at(token) = own;
    }
  }

  FOVEAL_DEVICE void decay(PerToken& exponents, int row, int token) {
    const float exponent = exponents.at(token);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int first =
          kHalfTokens * earlier_half() + 8 * group + 2 * (seat_.lane % tile::kRowLanes);
      const Two others = exponents.pair(first);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float factor = arch::exp2(exponent - others.elements[side]);
        float& pair = squares_[group / 2].at(row, group % 2, side);
        pair = first + side < token ? pair * factor : 0;
      }
    }
  }

  const Seat& seat_;
  TokenMatrix squares_[kBlocks]{};
};

struct StateProducts {
  Slab reads[2]{};  // by reader
  Slab writes{};
  TokenMatrix passing{};  // its diagonal has the sums of S * E

  template <int Values>
  FOVEAL_DEVICE void add(ValuePanel<Values>& panel, const Seat& seat) {
#pragma unroll 2
    for (int step = 0; step < Values / kSquareSide; ++step) {
      Fragment state;
      Fragment d_state;
      load_transposed(state, panel.states[0][step][seat.column], seat.lane);
      load_transposed(d_state, panel.states[1][step][seat.column], seat.lane);
      // In halves: as a right operand of 16 values, `state` would need its words in another order.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        arch::mma_k8<BFloat16>(passing.values + i % 2 * 4, d_state[i / 2 * 2],
                               d_state[i / 2 * 2 + 1], state[i]);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int in_record = kBlocks * seat.half + block;
#pragma unroll
        for (int reader = 0; reader < 2; ++reader) {
          add_product<Form::transposed>(
              reads[reader].values + 8 * block, state,
              seat.rows_first.in(panel.gradients[reader], kSquareSide * in_record, step));
        }
        add_product<Form::plain>(writes.values + 8 * block, d_state,
                                 lane_row(panel.updates[step][in_record], seat.lane));
      }
    }
  }
};

}  // namespace foveal::gpu::delta::backward::chunked
