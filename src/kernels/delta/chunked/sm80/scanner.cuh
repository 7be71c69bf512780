// A state warp's step through one chunk, by mma. It moves its own values and output. See walk.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "core/views.h"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/sm80/storage.cuh"
#include "kernels/delta/chunked/walk.cuh"
#include "tile/elements.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

template <class Shared>
class Scanner {
 public:
  FOVEAL_DEVICE Scanner(const DeltaProblem& problem, Shared& shared, const Item& item, int warp)
      : problem_(problem), shared_(shared), item_(item) {
    // In global memory two lanes take a token, 8 channels each.
    const int lane = tile::lane_index();
    const int token = lane / 2;
    const int channel = warp * tile::kWarpRows + lane % 2 * 8;
    const auto own = [&](const Rows& rows) {
      return static_cast<T*>(rows.data) + item.first_value + channel +
             rows.strides.offset(problem.batch_of(item.sequence), item.tokens.first + token,
                                 item.head);
    };
    values_ = own(problem.v);
    output_ = own(problem.out);
    tokens_left_ = channel < item.values && !item.finds_transition ? item.tokens.count - token : 0;
    own_chunk_ = shared.token_rows[warp].at(token, lane % 2);
    own_matrix_row_ = shared.token_rows[warp].at(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    fetch_values();
  }

  // Everything here has the state's rows as its rows, and tokens or keys as its columns.
  FOVEAL_DEVICE void advance(State<Shared>& state) {
    const bool writes_output = item_.has_output && tokens_left_ > 0;
    const Tokens values = take_values();
    const auto at = cursor_.take();
    auto& tiles = shared_.tiles[at.slot];
    auto& factors = shared_.factors[at.slot];
    const unsigned lane = lane_;
    const int row_lane = lane % tile::kRowLanes;
    shared_.ring.wait_full(at);

    TokenMatrix output{};
    TokenMatrix updates{};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      add_product(
          updates.values, values,
          &factors.transform[lane / kChunkTokens][part * kChunkTokens + lane % kChunkTokens]);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragment rows;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[i] = arch::pack<BFloat16>(state.values[8 * step + 2 * i],
                                       state.values[8 * step + 2 * i + 1]);
      }
      add_transposed_product(updates, rows, rows_first_.in(tiles.readers, kChunkTokens, step));
      add_transposed_product(output, rows, rows_first_.in(tiles.readers, 0, step));
    }
    decay_state<Shared>(state, factors, row_lane);

    const Four query_scale = factors.query_scale.by_lane[row_lane];
    output.scale_columns(0, query_scale.elements);
    add_transposed_product(output, rounded(updates).steps[0],
                           &factors.scores[lane / 8 % 2][lane / 16 * 8 + lane % 8]);
    if constexpr (!Shared::kPerChannel) {
      const Four update_scale = factors.update_scale.by_lane[row_lane];
      updates.scale_columns(0, update_scale.elements);
    }
    const Tokens writes = rounded(updates);
#pragma unroll
    for (int part = 0; part < (Shared::kPerChannel ? 2 : 1); ++part) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        add_product(state.values + 8 * step, writes,
                    columns_first_.in(tiles.end_keys[part], 0, step));
    }
    shared_.ring.release(at);
    send_output(output, writes_output);
  }

 private:
  using T = typename Shared::Element;
  using Tokens = tile::Operand<BFloat16, kChunkTokens>;
  static constexpr int kSteps = Shared::kKeyDim / 16;

  // Each multiplies by 16 x 16 elements, of which `right` is this lane's row as a fragment.
  FOVEAL_DEVICE static void add_product(float* sum, const Tokens& left, const void* right) {
    Fragment words;
    arch::load_transposed_matrices(words, right);
    arch::mma<BFloat16>(sum, left.steps[0], words[0], words[1]);
    arch::mma<BFloat16>(sum + 4, left.steps[0], words[2], words[3]);
  }

  FOVEAL_DEVICE static void add_transposed_product(TokenMatrix& sum, const Fragment& left,
                                                   const void* right) {
    Fragment words;
    arch::load_matrices(words, right);
    arch::mma<BFloat16>(sum.values, left, words[0], words[1]);
    arch::mma<BFloat16>(sum.values + 4, left, words[2], words[3]);
  }

  FOVEAL_DEVICE void fetch_values() {
    next_values_ = {};
    if (tokens_left_ > 0) next_values_ = *reinterpret_cast<const arch::Bytes16*>(values_);
  }

  // It also asks for the next chunk's.
  FOVEAL_DEVICE Tokens take_values() {
    arch::store_shared(own_chunk_, next_values_);
    values_ += kChunkTokens * problem_.v.strides.token;
    tokens_left_ -= kChunkTokens;
    fetch_values();
    arch::sync_warp();
    Tokens values;
    arch::load_transposed_matrices(values.steps[0], own_matrix_row_);
    tile::convert<T, BFloat16>(values.steps[0]);
    return values;
  }

  FOVEAL_DEVICE void send_output(const TokenMatrix& output, bool present) {
    tile::Operand<T, kChunkTokens> rounded_output;
    rounded_output.round(output);
    arch::store_transposed_matrices(own_matrix_row_, rounded_output.steps[0]);
    arch::sync_warp();
    const arch::Bytes16 chunk = arch::load_shared(own_chunk_);
    if (present) arch::store_global(output_, chunk);
    output_ += kChunkTokens * problem_.out.strides.token;
  }

  const DeltaProblem& problem_;
  Shared& shared_;
  const Item& item_;
  const T* values_;
  T* output_;
  int tokens_left_;  // from this lane's token of the next chunk; 0 if it has no channels
  arch::Bytes16* own_chunk_;
  arch::Bytes16* own_matrix_row_;
  arch::Bytes16 next_values_;
  tile::FragmentPlace rows_first_ = tile::FragmentPlace::rows_first();
  tile::FragmentPlace columns_first_ = tile::FragmentPlace::columns_first();
  // Through a shuffle, or ptxas would read it for every chunk, from a slow special register.
  int lane_ = arch::shuffle(tile::lane_index(), tile::lane_index());
  tile::RingCursor<kSlots> cursor_;
};

}  // namespace foveal::gpu::delta::chunked::sm80
