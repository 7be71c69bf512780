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
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::backward::chunked {

// One reader's block of later tokens, from this warp's half, with a half of earlier ones. The later
// ones are the rows of its sums.
class PairShare {
 public:
  // The earlier half has no pairs with the later, so these warps are free for other work.
  static constexpr int kFirstFreeWarp = kHalfWarps / 2;

  FOVEAL_DEVICE explicit PairShare(const Seat& seat) : seat_(seat) {}

  [[nodiscard]] FOVEAL_DEVICE bool present() const { return earlier_half() <= seat_.half; }

  [[nodiscard]] FOVEAL_DEVICE int later_block() const { return seat_.column % 2; }
  [[nodiscard]] FOVEAL_DEVICE int reader() const { return seat_.column / 2 % 2; }
  [[nodiscard]] FOVEAL_DEVICE int earlier_half() const { return seat_.column / kFirstFreeWarp; }

  // Makes dP and dB of the sums. With a decay per head they get D too, and lose the diagonal.
  template <class Shared>
  FOVEAL_DEVICE void publish(Slab& sums, Shared& shared, TokenSums& token_sums) {
    const bool across = earlier_half() < seat_.half;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int token = first_token() + 8 * row + seat_.lane / tile::kRowLanes;
      const float scale = shared.scales[reader()].at(token);
      sums.update_row(row, [&](float pair) { return pair * scale; });
      if (!across) publish_diagonal(sums, shared, token_sums, row, token);
      if constexpr (!Shared::kPerChannel) decay(sums, shared.exponents, row, token);
    }
    PackedSlab squares;
    squares.round(sums);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (!across && block > later_block()) continue;
      const int index = across ? square_across(later_block(), block)
                               : square_within(seat_.half, later_block(), block);
      store_square(shared.pairs[reader()][index], squares.steps[block], seat_.lane);
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int first_token() const {
    return kHalfTokens * seat_.half + kSquareSide * later_block();
  }

  template <class Shared>
  FOVEAL_DEVICE void publish_diagonal(const Slab& sums, Shared& shared, TokenSums& token_sums,
                                      int row, int token) const {
    const auto of = [&](int group) {
      return token % 2 == 0 ? sums.at(row, group, 0) : sums.at(row, group, 1);
    };
    const float own = later_block() == 0 ? of(row) : of(2 + row);
    if (seat_.lane / 8 != seat_.lane % tile::kRowLanes) return;
    if (reader() == kByKey) {
      token_sums.diagonal[token] = own;
    } else if constexpr (!Shared::kPerChannel) {
      shared.own_scores.at(token) = own;
    }
  }

  FOVEAL_DEVICE void decay(Slab& sums, PerToken& exponents, int row, int token) {
    const float exponent = exponents.at(token);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int first =
          kHalfTokens * earlier_half() + 8 * group + 2 * (seat_.lane % tile::kRowLanes);
      const Two others = exponents.pair(first);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float factor = arch::exp2(exponent - others.elements[side]);
        float& pair = sums.at(row, group, side);
        pair = first + side < token ? pair * factor : 0;
      }
    }
  }

  const Seat& seat_;
};

struct StateProducts {
  Slab reads[2]{};  // by reader
  Slab writes{};
  float passing[tile::kThreadRows]{};  // the sums of S * E
};

// Finds those on the diagonal of a product.
struct Passing {
  TokenMatrix product{};

  FOVEAL_DEVICE void add_to(StateProducts& products) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row)
      products.passing[row] += diagonal(product, row);
  }

  // Adds a step's share, and leaves its squares of S and E as left operands.
  template <int Values>
  FOVEAL_DEVICE void add(Fragment (&states)[2], ValuePanel<Values>& panel, int step,
                         const Seat& seat) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_transposed(states[i], panel.states[i][step][seat.column], seat.lane);
    // In halves: as a right operand of 16 values, S would need its words in another order.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      arch::mma_k8<BFloat16>(product.values + i % 2 * 4, states[1][i / 2 * 2],
                             states[1][i / 2 * 2 + 1], states[0][i]);
    }
  }
};

// One architecture's way to add a panel to the products. `start` may return before they are done.
template <bool Roomy>
class ValueUnit;

}  // namespace foveal::gpu::delta::backward::chunked
