// A consumer warpgroup: 64 rows of an item, from the queries to the stored result.
//
// In an item with rows for both, the warpgroups take turns on the tensor cores. A turn is the early
// steps of one tile's P V, the next tile's Q K^T, and the rest of P V, under which the next softmax
// starts. Smaller items go to each warpgroup in rotation, as one turn, so that the other can store
// its last item and load the next one's queries meanwhile.
#pragma once

#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "kernels/paged/batch/sm90/warp_rows.cuh"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fitted_queries.cuh"
#include "tile/fragments.cuh"
#include "tile/key_scales.cuh"
#include "tile/logits.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/softmax.cuh"
#include "tile/turns.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Params& params, Shared& shared, int consumer_warp)
      : params_(params), shared_(shared), warp_(consumer_warp), turns_(warpgroup(), true) {}

  FOVEAL_DEVICE void run() {
    int next_alone = 0;
    for_each_work(shared_, [&](const Work& work, int slot) {
      work_slot_ = slot;
      paired_ = tile::uniform(work.is_paired() ? 1 : 0) != 0;
      const bool is_own = paired_ || next_alone == warpgroup();
      if (!paired_) next_alone ^= 1;
      if (is_own) {
        attend();
      } else {
        skip(2 * tile::uniform(work.tiles));
      }
    });
  }

 private:
  using T = typename Shared::Element;
  using Cursor = tile::RingCursor<Shared::kSlots>;
  using Weights = tile::Operand<T, Shared::kTileKeys>;
  static constexpr bool kFp8 = Shared::kFp8;
  static constexpr int kSteps = Weights::kSteps;
  static constexpr int kEarlySteps = Shared::kConfig.early_steps;
  static constexpr bool kOverlaps = kEarlySteps < kSteps;

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp_ >> 2; }
  [[nodiscard]] FOVEAL_DEVICE bool noted(int flags) const { return note_.has(flags); }

  [[nodiscard]] FOVEAL_DEVICE WarpRows rows() const {
    return {params_, shared_.work[work_slot_], shared_.row_places + warp_ * tile::kWarpRows,
            (paired_ ? warp_ : warp_ & (tile::kWarpgroupWarps - 1)) * tile::kWarpRows};
  }

  FOVEAL_DEVICE void skip(int slots) {
    const unsigned place = cursor_.slot + slots;
    cursor_ = {static_cast<int>(place % Shared::kSlots),
               static_cast<int>(cursor_.lap_parity ^ (place / Shared::kSlots & 1))};
  }

  FOVEAL_DEVICE void attend() {
    rows().find_places(shared_.jobs);
    load_queries();
    softmax_.reset();
    output_ = {};
    // A barrier tells only two laps apart. With the turn, all earlier tiles have landed.
    turns_.await();
    const Cursor k_at = start_scores();
    pass_turn();
    finish<0>(scores_, k_at);
    weigh_every_tile();
    const Cursor v_at = start_output<kSteps>();
    if (paired_) turns_.pass();
    finish<0>(output_, v_at);
    rows().store(softmax_, output_, value_scale_);
  }

  FOVEAL_DEVICE void load_queries() {
    const PagedProblem& problem = params_.problem;
    rows().load_queries(queries_);
    if constexpr (kFp8) {
      const int kv_head = rows().work.kv_head;
      input_scales_[0] = input_scales_[1] =
          params_.scales_vary ? 1 : problem.k.scale.at(0, 0, kv_head);
      value_scale_ = params_.scales_vary ? 1 : problem.v.scale.at(0, 0, kv_head);
      if (problem.q.dtype == BFloat16::kDType) tile::fit_to_half(queries_, input_scales_);
    }
    if constexpr (!Shared::kQInRegisters) {
      const int first_row = (warp_ & (tile::kWarpgroupWarps - 1)) * tile::kWarpRows;
#pragma unroll
      for (int step = 0; step < Shared::kHeadDim / 16; ++step)
        arch::store_matrices(shared_.q[warpgroup()].fragment(first_row, step),
                             queries_.steps[step]);
      arch::fence_async_proxy();  // the turn's barrier follows
    }
  }

  // A lone warpgroup's turn ends once all its tiles have landed.
  FOVEAL_DEVICE void pass_turn() {
    if (!paired_ && noted(TileNote::kLast)) shared_.kv_ring.wait_full(cursor_);
    if (paired_ || noted(TileNote::kLast)) turns_.pass();
  }

  // Starts with the scores of the item's first tile, and ends with the weights of its last.
  FOVEAL_DEVICE void weigh_every_tile() {
    do {
      weigh_exactly();
    } while (!noted(TileNote::kLast) && !try_next_tiles());
  }

  // Returns true at the item's end, and false if the latest scores need `weigh_exactly`.
  FOVEAL_DEVICE bool try_next_tiles() {
    while (true) {
      const Cursor v_at = start_output<kEarlySteps>();
      const Cursor k_at = start_scores();
      if constexpr (kOverlaps) {
        add_values<kEarlySteps, kSteps>(v_at);
        arch::wgmma_commit();
      }
      pass_turn();
      if constexpr (!kOverlaps) finish<1>(output_, v_at);
      finish<(kOverlaps ? 1 : 0)>(scores_, k_at);
      if (noted(TileNote::kExact | TileNote::kEdge | TileNote::kHoles)) [[unlikely]] {
        if constexpr (kOverlaps) finish<0>(output_, v_at);
        return false;
      }

      const float slopes[tile::kThreadRows] = {params_.scale.outer_log2 * input_scales_[0],
                                               params_.scale.outer_log2 * input_scales_[1]};
      float sums[tile::kThreadRows];
      softmax_.try_weigh<0, kEarlySteps>(weights_, scores_, tile::Unchanged{}, slopes, sums);
      if constexpr (kOverlaps) {
        // The barrier's loop starts a basic block, above which ptxas cannot hoist the wait.
        tile::pin<0, kEarlySteps>(weights_);
        shared_.kv_ring.wait_full(v_at);
        finish<0>(output_, v_at);
        softmax_.try_weigh<kEarlySteps, kSteps>(weights_, scores_, tile::Unchanged{}, slopes, sums);
      }
      const bool suspect = softmax_.is_suspect<T>(sums[0]) || softmax_.is_suspect<T>(sums[1]);
      if (arch::any_lane(noted(TileNote::kLast) || suspect)) [[unlikely]] {
        if (arch::any_lane(suspect)) return false;
        softmax_.add(sums);
        return true;
      }
      softmax_.add(sums);
    }
  }

  // Begins a turn with the first `Steps` steps of P V.
  template <int Steps>
  FOVEAL_DEVICE Cursor start_output() {
    const Cursor at = cursor_.take();
    shared_.kv_ring.wait_full(at);
    tile::pin(output_);
    tile::pin<0, kSteps>(weights_);
    if (paired_) turns_.await();
    arch::wgmma_fence();
    add_values<0, Steps>(at);
    arch::wgmma_commit();
    return at;
  }

  // ptxas refuses a product with more registers than a thread has at the launch.
  template <int Begin, int End>
  FOVEAL_DEVICE void add_values(Cursor at) {
    constexpr int kColumns = Shared::kHeadDim > 128 ? 128 : Shared::kHeadDim;
    const auto* const parts =
        reinterpret_cast<const tile::SharedTile<T, Shared::kTileKeys, kColumns>*>(
            &shared_.slots[at.slot]);
#pragma unroll
    for (int step = Begin; step < End; ++step) {
#pragma unroll
      for (int part = 0; part < Shared::kHeadDim / kColumns; ++part) {
        arch::wgmma<T, kColumns, arch::Major::mn>(output_.values + part * kColumns / 2,
                                                  weights_.steps[step], parts[part].row_step(step),
                                                  true);
      }
    }
  }

  FOVEAL_DEVICE Cursor start_scores() {
    const Cursor at = cursor_.take();
    shared_.kv_ring.wait_full(at);
    note_ = shared_.notes[at.slot];
    arch::wgmma_fence();
    if constexpr (Shared::kQInRegisters) {
      tile::multiply_transposed(scores_, queries_, shared_.slots[at.slot]);
    } else {
      tile::multiply_transposed(scores_, shared_.q[warpgroup()], shared_.slots[at.slot]);
    }
    arch::wgmma_commit();
    return at;
  }

  // A warp of a lone warpgroup releases the slot for the other's too.
  template <int Pending, int Columns>
  FOVEAL_DEVICE void finish(tile::Accumulator<Columns>& product, Cursor at) {
    tile::await_product<Pending>(product);
    arch::sync_warp();
    const bool elected = arch::elect_one();
    if (elected) arch::arrive(shared_.kv_ring.empty[at.slot]);
    if (elected && !paired_) arch::arrive(shared_.kv_ring.empty[at.slot]);
  }

  // One for each of this thread's columns, in a tile's array.
  struct KeyScales {
    const float* scales;

    [[nodiscard]] FOVEAL_DEVICE tile::Vector<float, 4> of_step(int step) const {
      const float* const own = scales + 16 * step + tile::fragment_column();
      const auto low = tile::load_vector<2>(own);
      const auto high = tile::load_vector<2>(own + 8);
      return {{low.elements[0], low.elements[1], high.elements[0], high.elements[1]}};
    }
  };

  FOVEAL_DEVICE void weigh_exactly() {
    const auto& extras = shared_.extras[note_.extras()];
    if constexpr (kFp8) {
      scores_.scale_rows(input_scales_);
      if (params_.scales_vary) tile::scale_keys(&scores_, KeyScales{extras.k_scales});
    }
    const bool has_alibi = params_.problem.options.alibi.present();
    const float scale =
        tile::to_logits(scores_, params_.scale, params_.scale.capped(), has_alibi, tile::NoPlace{});
    if (has_alibi) rows().add_alibi(scores_, note_.first_key);
    if (noted(TileNote::kEdge | TileNote::kHoles))
      rows().hide(scores_, note_.first_key, noted(TileNote::kHoles) ? extras.present : nullptr);
    float rescale[tile::kThreadRows];
    softmax_.weigh(weights_, scores_, scale, rescale);
    if (kFp8 && params_.scales_vary) scale_weights(extras, rescale);
    output_.scale_rows(rescale);
  }

  FOVEAL_DEVICE void scale_weights(const typename Shared::Extras& extras,
                                   float (&rescale)[tile::kThreadRows]) {
    value_scale_ = extras.inverse_gain;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      rescale[row] *= extras.gain_change;
#pragma unroll
      for (int group = 0; group < 2 * kSteps; ++group) {
        const auto scales =
            tile::load_vector<2>(extras.v_scales + 8 * group + tile::fragment_column());
        weights_.set(row, group, weights_.at(row, group, 0) * scales.elements[0],
                     weights_.at(row, group, 1) * scales.elements[1]);
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  int work_slot_ = 0;
  bool paired_ = false;
  Cursor cursor_;
  tile::Turns<kWarpgroups> turns_;
  typename Shared::Note note_{};  // of the tile whose scores came last

  tile::Operand<T, Shared::kHeadDim> queries_{};
  tile::Accumulator<Shared::kTileKeys> scores_{};
  Weights weights_{};
  tile::Accumulator<Shared::kHeadDim> output_{};
  tile::OnlineSoftmax softmax_{};

  // Only FP8 changes these.
  float input_scales_[tile::kThreadRows] = {1, 1};
  float value_scale_ = 1;
};

}  // namespace foveal::gpu::paged::batch
