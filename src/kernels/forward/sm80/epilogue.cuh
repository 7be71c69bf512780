// A warp writes its rows. A 16-bit output passes through the warp's tile of Q.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/products.cuh"
#include "kernels/forward/sm80/queries.cuh"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/forward/sm80/warp_state.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/row_chunks.cuh"
#include "tile/row_totals.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

template <class S>
class Epilogue {
 public:
  FOVEAL_DEVICE Epilogue(const Params& params, S& shared, int warp)
      : params_(params),
        problem_(params.problem),
        work_(shared.work),
        staging_(shared.queries(warp)),
        own_(params, shared.work, warp) {}

  FOVEAL_DEVICE void run(WarpState<S>& state) {
    const CoarseTerm& coarse = params_.coarse;
    if (!S::kScaled && coarse.gate.data != nullptr)
      own_.load(staging_, coarse.gate, work_.q_batch, problem_.value_dim);
    finish_rows(state);
    if (!S::kScaled && coarse.fine.data != nullptr) store_fine(state.output);
    if (!S::kScaled && coarse.output != nullptr) add_coarse_term(state.output);

    const Rows& out = problem_.outputs.out;
    const auto address =
        own_.exists ? reinterpret_cast<std::uintptr_t>(own_.address(out, work_.out_batch)) : 0;
    if (out.dtype == DType::float32) return store_floats(state.output, address);
    out.dtype == DType::float16 ? stage<Half>(state.output) : stage<BFloat16>(state.output);
    arch::sync_warp();
    store_staged(address);
  }

 private:
  static constexpr int kRows = S::kThreadRows;
  static constexpr int kGroups = S::kValueDim / 8;

  // Writes the statistics, and turns the sums into the output.
  FOVEAL_DEVICE void finish_rows(WarpState<S>& state) const {
    float value_scale = S::kScaled ? 1 : problem_.dropout.gain;
    if (S::kScaled && work_.live_tokens > 0) {
      value_scale = params_.pages.scales_vary
                        ? state.value_gain.inverse()
                        : problem_.v_scale.at(work_.sequence_idx, 0, work_.kv_head);
    }
    if constexpr (S::kDequantized) {
      constexpr float kRaise = 1 << kHeadroomBits;
      value_scale *= kRaise;
#pragma unroll
      for (int i = 0; i < kRows; ++i) state.softmax[i / 2].partial_sum[i % 2] *= kRaise;
    }
    const std::uint32_t existing = arch::ballot(own_.exists);
    const std::uint32_t live = arch::ballot(own_.live);
    if (live != existing) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if ((live >> tile::fragment_row(i) & 1) != 0) continue;
        state.softmax[i / 2].reference[i % 2] = -kInfinity;
        state.softmax[i / 2].partial_sum[i % 2] = 0;
        state.output[i / 2].update_row(i % 2, [](float /*sum*/) { return 0.0F; });
      }
    }
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) {
      const int row = tile::fragment_row(2 * band + tile::RowTotals::own_row());
      const int token = arch::shuffle(own_.token, row);
      const int head = arch::shuffle(own_.head, row);
      const tile::RowTotals totals =
          tile::total_rows(state.softmax[band], problem_, [&] { return head; }, 1);
      if ((existing >> row & 1) != 0) totals.store(problem_.outputs, work_.out_batch, token, head);
      // The scale may be NaN if no row sees a key.
      const auto scaled = [&](float factor) {
        return S::kScaled && factor == 0 ? 0 : factor * value_scale;
      };
      state.output[band].scale_rows({scaled(totals.factors[0]), scaled(totals.factors[1])});
    }
  }

  // This thread's word of the tile, for two channels of its row i.
  FOVEAL_DEVICE std::uint32_t& staged(int i, int channel) const {
    const TilePlace<S::kWarpRows> place(tile::fragment_row(0), 0);
    const auto own = static_cast<unsigned>(channel);
    return reinterpret_cast<std::uint32_t*>(place.moved(&staging_, 8 * i, own / 8))[own % 8 / 2];
  }

  // The tile of Q holds the gates, so these rows do not pass through it.
  FOVEAL_DEVICE void store_fine(const typename S::Output& output) const {
    const auto address =
        own_.exists
            ? reinterpret_cast<std::uintptr_t>(own_.address(params_.coarse.fine, work_.out_batch))
            : 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      auto* const target =
          reinterpret_cast<typename S::Operand*>(arch::shuffle(address, tile::fragment_row(i)));
      tile::store_chunks(target, target != nullptr ? problem_.value_dim : 0, output[i / 2], i % 2);
    }
  }

  // A video's item has one head.
  FOVEAL_DEVICE void add_coarse_term(typename S::Output& output) const {
    using T = typename S::Operand;
    const float* const coarse =
        params_.coarse.row(problem_, work_.q_batch, work_.first_head, work_.block_row);
    const bool gated = params_.coarse.gate.data != nullptr;
    arch::wait_for_copies<0>();
    arch::sync_warp();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int channel = 8 * group + tile::fragment_column();
      const auto terms =
          tile::load_vector<2>(coarse + (channel < problem_.value_dim ? channel : 0));
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const std::uint32_t gates = gated ? staged(i, channel) : arch::pack<T>(1, 1);
        output[i / 2].at(i % 2, group, 0) += terms.elements[0] * tile::unpack<T>(gates, 0);
        output[i / 2].at(i % 2, group, 1) += terms.elements[1] * tile::unpack<T>(gates, 1);
      }
    }
  }

  // In these two, lane r has the address of row r, or 0.
  FOVEAL_DEVICE void store_floats(const typename S::Output& output, std::uintptr_t address) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      auto* const target = reinterpret_cast<float*>(arch::shuffle(address, tile::fragment_row(i)));
      const int width = target != nullptr ? problem_.value_dim : 0;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const ChannelPair pair = pair_of<S>(output[i / 2], i % 2, group);
        if (pair.channel < width)
          tile::store_vector<2>(target + pair.channel, {{pair.values[0], pair.values[1]}});
      }
    }
  }

  FOVEAL_DEVICE void store_staged(std::uintptr_t address) const {
    const int own_row = tile::lane_index() / tile::kPanelChunks;
    const int own_chunk = tile::lane_index() % tile::kPanelChunks;
    const TilePlace<S::kWarpRows> place(own_row, own_chunk);
#pragma unroll
    for (int row = 0; row < S::kWarpRows; row += tile::kWarpThreads / tile::kPanelChunks) {
      auto* const target = reinterpret_cast<arch::Bytes16*>(arch::shuffle(address, own_row + row));
      const int chunks = target != nullptr ? problem_.value_dim / 8 - own_chunk : 0;
#pragma unroll
      for (int chunk = 0; chunk < kGroups; chunk += tile::kPanelChunks) {
        const arch::Bytes16 bits =
            *reinterpret_cast<const arch::Bytes16*>(place.moved(&staging_, row, chunk));
        if (chunk < chunks) arch::store_global(target + own_chunk + chunk, bits);
      }
    }
  }

  template <class Out>
  FOVEAL_DEVICE void stage(const typename S::Output& output) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const ChannelPair pair = pair_of<S>(output[i / 2], i % 2, group);
        staged(i, pair.channel) = arch::pack<Out>(pair.values[0], pair.values[1]);
      }
    }
  }

  const Params& params_;
  const AttentionProblem& problem_;
  const Work& work_;
  typename S::QTile& staging_;
  LaneRow<S> own_;
};

}  // namespace foveal::gpu::forward::sm80
