// A state warp's products, by mma. It moves its own values and output.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "core/views.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/scanner.cuh"
#include "kernels/delta/chunked/sm80/storage.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

// sm90/unit.cuh describes the functions.
template <class Shared, bool Reverse>
class Unit {
 public:
  static constexpr int kRoundedKeys = 16;

  FOVEAL_DEVICE Unit(const DeltaProblem& problem, Shared& shared, const Item<Reverse>& item,
                     int warp)
      : problem_(problem) {
    // In global memory two lanes take a token, 8 channels each.
    const int lane = tile::lane_index();
    const int channel = warp * tile::kWarpRows + lane % 2 * 8;
    const auto own = [&](const Rows& rows) {
      return static_cast<std::uint16_t*>(rows.data) + item.first_row + channel +
             rows.strides.offset(problem.batch_of(item.sequence), item.tokens.first, item.head);
    };
    values_ = own(problem.v);
    output_ = own(problem.out);
    tokens_ = channel < item.values ? item.tokens.count : 0;
    token_ = item.chunk_at(0) * kChunkTokens + lane / 2;
    own_chunk_ = shared.token_rows[warp].at(lane / 2, lane % 2);
    own_matrix_row_ = shared.token_rows[warp].at(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    fetch_values();
  }

  // It also asks for the next chunk's.
  FOVEAL_DEVICE Tokens take_values(typename Shared::Tiles& /*tiles*/) {
    arch::sync_warp();
    arch::store_shared(own_chunk_, next_values_);
    token_ += kStride;
    fetch_values();
    arch::sync_warp();
    Tokens values;
    arch::load_transposed_matrices(values.steps[0], own_matrix_row_);
    return values;
  }

  FOVEAL_DEVICE void send_output(typename Shared::Tiles& /*tiles*/, const Fragment& words) const {
    arch::store_transposed_matrices(own_matrix_row_, words);
    arch::sync_warp();
    const arch::Bytes16 chunk = arch::load_shared(own_chunk_);
    const int token = token_ - kStride;
    if (has(token)) arch::store_global(output_ + token * problem_.out.strides.token, chunk);
  }

  // The products have finished when they return.
  template <class... Registers>
  FOVEAL_DEVICE static void hold(Registers&... /*registers*/) {}
  template <class... Registers>
  FOVEAL_DEVICE static void start(Registers&... /*registers*/) {}
  FOVEAL_DEVICE static void commit() {}
  template <int Pending, int Columns>
  FOVEAL_DEVICE static void await(tile::Accumulator<Columns>& /*result*/) {}

  template <int Columns, class Tile>
  FOVEAL_DEVICE void recall(tile::Accumulator<Columns>& sum, const Tokens& batch, Tile& tile,
                            int first_row, int step) const {
    if (step == 0) sum = {};
#pragma unroll
    for (int row = 0; row < Columns; row += 16) {
      add_product<Form::transposed>(sum.values + row / 2, batch.steps[0],
                                    rows_first_.in(tile, first_row + row, step));
    }
  }

  template <Form As>
  FOVEAL_DEVICE void mix(TokenMatrix& sum, const Tokens& left, const TokenSquare& right,
                         bool accumulate) const {
    if (!accumulate) sum = {};
    add_product<As>(sum.values, left.steps[0], right, lane_);
  }

  template <class Tile>
  FOVEAL_DEVICE void update(State<Shared>& state, const Tokens& left, Tile& tile,
                            int first_row) const {
#pragma unroll
    for (int step = 0; step < Shared::kKeyDim / 16; ++step) {
      add_product<Form::plain>(state.values + 8 * step, left.steps[0],
                               columns_first_.in(tile, first_row, step));
    }
  }

 private:
  static constexpr int kStride = Reverse ? -kChunkTokens : kChunkTokens;

  [[nodiscard]] FOVEAL_DEVICE bool has(int token) const {
    return static_cast<unsigned>(token) < tokens_;
  }

  FOVEAL_DEVICE void fetch_values() {
    next_values_ = {};
    if (has(token_)) {
      next_values_ =
          *reinterpret_cast<const arch::Bytes16*>(values_ + token_ * problem_.v.strides.token);
    }
  }

  const DeltaProblem& problem_;
  const std::uint16_t* values_;
  std::uint16_t* output_;
  unsigned tokens_;  // of the run; 0 if this lane has no channels
  int token_;        // this lane's, of the next chunk
  arch::Bytes16* own_chunk_;
  arch::Bytes16* own_matrix_row_;
  arch::Bytes16 next_values_;
  tile::FragmentPlace rows_first_ = tile::FragmentPlace::rows_first();
  tile::FragmentPlace columns_first_ = tile::FragmentPlace::columns_first();
  // Through a shuffle, or ptxas would read it for every chunk, from a slow special register.
  unsigned lane_ = arch::shuffle(tile::lane_index(), tile::lane_index());
};

}  // namespace foveal::gpu::delta::chunked::sm80
