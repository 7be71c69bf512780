// A consumer warpgroup: 64 rows of each work item, from scores to the stored output.
//
// A turn on the tensor cores is the early steps of one tile's P V, the next tile's Q K^T, and the
// rest of P V. The next softmax starts under that rest, in the registers that the early steps have
// freed. An item's last P V shares its turn with the next item's first Q K^T, and goes wholly
// before it, so that the output can be stored meanwhile.
#pragma once

#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/arithmetic.h"
#include "kernels/forward/sm90/dense/epilogue.cuh"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/dense/warp_rows.cuh"
#include "tile/fp8_softmax.cuh"
#include "tile/fragments.cuh"
#include "tile/lazy_softmax.cuh"
#include "tile/logits.cuh"
#include "tile/masks.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/row_totals.cuh"
#include "tile/softmax.cuh"
#include "tile/turns.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Params& params, Shared& shared, int consumer_warp)
      : params_(params),
        shared_(shared),
        warp_(consumer_warp),
        turns_(rows().warpgroup(), takes_turns()) {}

  // The end of the work comes as one more item, with a Q and a K that hold anything.
  FOVEAL_DEVICE void run() {
    turns_.await();
    finish_first_scores(start_next_item());
    while (rows().work.exists()) {
      if (!kFp8 && !Shared::kUnions && has_no_rows()) [[unlikely]] {
        sit_out_item();
        continue;
      }
      weigh_every_tile();
      finish_item();
    }
    arch::wait_for_store_sources();
  }

 private:
  using T = typename Shared::Element;
  using Cursor = tile::RingCursor<Shared::kSlots>;
  using WorkCursor = tile::RingCursor<Shared::kWorkSlots>;
  using Scores = tile::Accumulator<Shared::kTileKeys>;
  using Weights = tile::Operand<tile::Weight<T>, Shared::kTileKeys>;
  static constexpr bool kFp8 = Shared::kFp8;
  static constexpr int kSteps = Weights::kSteps;
  static constexpr int kEarlySteps = Shared::kEarlySteps;
  static constexpr bool kOverlaps = kEarlySteps < kSteps;
  // After such a tile, the loop over plain ones stops.
  static constexpr int kStops = TileNote::kLast | (kFp8 ? TileNote::kNewRun : 0);

  [[nodiscard]] FOVEAL_DEVICE WarpRows rows() const {
    return {params_, shared_.work[work_at_.slot], shared_.row_places, shared_.mask_rows, warp_};
  }

  [[nodiscard]] FOVEAL_DEVICE auto live_rows() const {
    return [this](int row) { return rows().is_live(row); };
  }

  [[nodiscard]] FOVEAL_DEVICE bool capped() const {
    return !Shared::kPlainScores && params_.scale.capped();
  }

  // A cap makes the special-function unit the limit. Two warpgroups keep it busier unsynchronised.
  [[nodiscard]] FOVEAL_DEVICE bool takes_turns() const {
    return Shared::kWarpgroups > 2 || !capped();
  }

  [[nodiscard]] FOVEAL_DEVICE bool noted(int flags) const { return (note_.flags & flags) != 0; }

  [[nodiscard]] FOVEAL_DEVICE bool has_no_rows() const {
    const WarpRows own = rows();
    return arch::any_lane(own.warpgroup() * params_.plan.warpgroup_tokens >= own.work.tokens);
  }

  // Takes an item's turns, but leaves the tensor cores to the warpgroups that have rows.
  FOVEAL_DEVICE void sit_out_item() {
    const WorkCursor item = work_at_;
    while (true) {
      const Cursor v_at = cursor_.take();
      shared_.kv_ring.wait_full(v_at);
      shared_.kv_ring.release(v_at);
      arch::sync_warp();
      turns_.await();
      if (arch::any_lane(noted(TileNote::kLast))) break;
      const Cursor k_at = cursor_.take();
      turns_.pass();
      shared_.kv_ring.wait_full(k_at);
      note_ = shared_.notes[k_at.slot];
      release_keys(k_at);
      arch::sync_warp();
    }
    const Cursor k_at = start_next_item();
    shared_.work_ring.release(item);
    finish_first_scores(k_at);
  }

  // Ends a turn with the next item's first Q K^T.
  FOVEAL_DEVICE Cursor start_next_item() {
    work_at_ = work_cursor_.take();
    shared_.work_ring.wait_full(work_at_);
    if (kFp8 && rows().work.exists()) rows().load_input_scales(input_scales_);
    if (Shared::kAlibi && rows().work.exists()) rows().load_alibi_slopes(alibi_slopes_);
    shared_.q_ring.wait_full(q_cursor_);
    if constexpr (Shared::kQInRegisters) {
      tile::load(queries_, shared_.q[rows().warpgroup()], rows().first_row());
    }
    const Cursor k_at = start_scores();
    turns_.pass();
    return k_at;
  }

  // Starts with the scores of the item's first tile, and ends with the weights of its last.
  FOVEAL_DEVICE void weigh_every_tile() {
    softmax_.reset();
    long_sum_.reset();
    has_output_ = false;
    if (params_.mask_summary.visible.words != nullptr) rows().find_mask_rows();
    while (true) {
      weigh_exactly();
      do {
        if (noted(kStops)) [[unlikely]] {
          if (noted(TileNote::kLast)) return;
          start_new_run();
        }
      } while (try_next_tiles());
    }
  }

  FOVEAL_DEVICE void start_new_run() {
    if constexpr (kFp8) {
      if (!long_sum_.has_started()) await_staging<Shared>(rows());
      long_sum_.absorb(output_, shared_.outputs[rows().warpgroup()].long_sum);
      has_output_ = Shared::LongSum::kKeepsRemainder;
    }
  }

  // Takes one turn or more. Returns false if the latest scores still need `weigh_exactly`.
  FOVEAL_DEVICE bool try_next_tiles() {
    while (true) {
      const Cursor v_at = start_output<kEarlySteps>();
      const Cursor k_at = start_scores();
      if constexpr (kOverlaps) {
        tile::multiply<kEarlySteps, kSteps>(output_, weights_, shared_.slots[v_at.slot].v, true);
        arch::wgmma_commit();
      }
      turns_.pass();
      if constexpr (Shared::kAlibi) find_ramp();
      // A branch costs some 35 clocks here, so a plain tile meets only this one and the last.
      if (!noted(TileNote::kEdge | TileNote::kMasked | TileNote::kExact)) [[likely]] {
        finish_turn(v_at, k_at);
      } else if (!finish_turn_and_hide(v_at, k_at)) {
        if constexpr (kOverlaps) finish_output<0>(v_at);
        return false;
      }
      float sums[tile::kThreadRows];
      if constexpr (Shared::kAlibi) {
        try_weigh(tile::Unchanged{}, v_at, sums, ramp_);
      } else if (!kFp8 && capped()) {
        try_weigh(tile::Softcap{params_.scale.inner}, v_at, sums);
      } else {
        try_weigh(tile::Unchanged{}, v_at, sums);
      }
      const bool suspect =
          softmax_.template is_suspect<T>(sums[0]) || softmax_.template is_suspect<T>(sums[1]);
      if (arch::any_lane(noted(kStops) || suspect)) [[unlikely]] {
        if constexpr (kFp8) {
          softmax_.set_earlier_tiles(note_.earlier_tiles());
          if (noted(TileNote::kNewRun)) softmax_.watch();
        }
        if (softmax_.rejects(weights_, sums, live_rows())) return false;
        softmax_.add(sums);
        return true;
      }
      softmax_.add(sums);
    }
  }

  // While the products run.
  FOVEAL_DEVICE void find_ramp() {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row)
      ramp_.set(row, alibi_slopes_[row], rows().distance_to(note_.first_key, row));
  }

  FOVEAL_DEVICE void finish_turn(Cursor v_at, Cursor k_at) {
    if constexpr (!kOverlaps) finish_output<1>(v_at);
    finish_scores<(kOverlaps ? 1 : 0)>(k_at);
  }

  // Returns false if the scores need `weigh_exactly` instead.
  FOVEAL_DEVICE bool finish_turn_and_hide(Cursor v_at, Cursor k_at) {
    const bool masked = !Shared::kPlainScores && noted(TileNote::kMasked);
    if (noted(TileNote::kExact) || (masked && !softmax_.has_usable_references(live_rows()))) {
      finish_turn(v_at, k_at);
      if constexpr (kFp8) softmax_.allow_falls();
      return false;
    }
    // A mask's bits come from global memory, so they are asked for while the products run.
    const tile::VisibleRows visible =
        rows().visible(note_.first_key, !masked || noted(TileNote::kEdge), masked);
    finish_turn(v_at, k_at);
    tile::hide(scores_, visible);
    return true;
  }

  // Ends with the scores of the next item's first tile.
  FOVEAL_DEVICE void finish_item() {
    const WorkCursor item = work_at_;
    const WarpRows item_rows = rows();
    const Cursor v_at = start_output<kSteps>();
    const tile::RowTotals totals = tile::total_rows(
        softmax_, params_.problem, [&] { return item_rows.place(tile::RowTotals::own_row()).head; },
        item_rows.work.value_scale);
    const Cursor k_at = start_next_item();
    finish_output<1>(v_at);
    if constexpr (kFp8) long_sum_.add_to(output_, shared_.outputs[item_rows.warpgroup()].long_sum);
    store_item(shared_, item_rows, output_, totals);
    shared_.work_ring.release(item);
    finish_first_scores(k_at);
  }

  // Begins a turn with the first `Steps` steps of P V.
  template <int Steps>
  FOVEAL_DEVICE Cursor start_output() {
    const Cursor at = cursor_.take();
    shared_.kv_ring.wait_full(at);
    tile::pin(output_);
    tile::pin<0, kSteps>(weights_);
    turns_.await();
    arch::wgmma_fence();
    tile::multiply<0, Steps>(output_, weights_, shared_.slots[at.slot].v, has_output_);
    arch::wgmma_commit();
    has_output_ = true;
    return at;
  }

  FOVEAL_DEVICE Cursor start_scores() {
    const Cursor at = cursor_.take();
    const auto& keys = shared_.slots[at.slot].k;
    shared_.kv_ring.wait_full(at);
    note_ = shared_.notes[at.slot];
    if constexpr (Shared::kUnions) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row)
        chose_[row] = (shared_.choosers[at.slot] >> rows().place(row).token & 1) != 0;
    }
    arch::wgmma_fence();
    if constexpr (Shared::kQInRegisters) {
      tile::multiply_transposed(scores_, queries_, keys);
    } else {
      tile::multiply_transposed(scores_, shared_.q[rows().warpgroup()], keys);
    }
    arch::wgmma_commit();
    return at;
  }

  template <int Pending>
  FOVEAL_DEVICE void finish_scores(Cursor k_at) {
    tile::await_product<Pending>(scores_);
    release_keys(k_at);
  }

  FOVEAL_DEVICE void release_keys(Cursor k_at) {
    shared_.kv_ring.release(k_at);
    if (!Shared::kQInRegisters && noted(TileNote::kLast)) shared_.q_ring.release(q_cursor_.take());
  }

  // Only a finished product shows that Q's loads are over, so that the next copy cannot pass them.
  FOVEAL_DEVICE void finish_first_scores(Cursor k_at) {
    finish_scores<0>(k_at);
    if constexpr (Shared::kQInRegisters) shared_.q_ring.release(q_cursor_.take());
  }

  template <int Pending>
  FOVEAL_DEVICE void finish_output(Cursor v_at) {
    tile::await_product<Pending>(output_);
    shared_.kv_ring.release(v_at);
  }

  template <class Transform>
  FOVEAL_DEVICE void try_weigh(const Transform& transform, Cursor v_at,
                               float (&sums)[tile::kThreadRows], const auto&... tilt) {
    const float slopes[tile::kThreadRows] = {params_.scale.outer_log2 * input_scales_[0],
                                             params_.scale.outer_log2 * input_scales_[1]};
    tile::Softmax<T> trial = softmax_;
    if constexpr (Shared::kUnions) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        if (!chose_[row]) trial.stale_intercept[row] = -kInfinity;
      }
    }
    trial.template try_weigh<0, kEarlySteps>(weights_, scores_, transform, slopes, sums, tilt...);
    if constexpr (kOverlaps) {
      // This V landed long ago. But ptxas hoists a wait for products to the top of its basic block,
      // and the barrier's loop starts a new one.
      tile::pin<0, kEarlySteps>(weights_);
      shared_.kv_ring.wait_full(v_at);
      finish_output<0>(v_at);
      trial.template try_weigh<kEarlySteps, kSteps>(weights_, scores_, transform, slopes, sums,
                                                    tilt...);
    }
  }

  FOVEAL_DEVICE void weigh_exactly() {
    if constexpr (kFp8) {
      scores_.scale_rows(input_scales_);
      softmax_.set_earlier_tiles(note_.earlier_tiles());
    }
    const bool biased = !Shared::kPlainScores && noted(TileNote::kMasked) &&
                        params_.mask_summary.bias.data != nullptr;
    const float scale = tile::to_logits(scores_, params_.scale, capped(), biased || Shared::kAlibi,
                                        tile::NoPlace{});
    if constexpr (Shared::kAlibi) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        tile::add_alibi(scores_, row, alibi_slopes_[row],
                        tile::distances_from(rows().distance_to(note_.first_key, row)));
      }
    }
    if (biased) {
      rows().template add_bias<std::conditional_t<kFp8, float, T>>(scores_, note_.first_key);
    } else if (noted(TileNote::kEdge | TileNote::kMasked)) {
      tile::hide(scores_,
                 rows().visible(note_.first_key, noted(TileNote::kEdge), noted(TileNote::kMasked)));
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (!chose_[row]) scores_.update_row(row, [](float /*score*/) { return -kInfinity; });
    }
    float rescale[tile::kThreadRows];
    if constexpr (kFp8) {
      softmax_.weigh(weights_, scores_, scale, rescale);
    } else {
      tile::weigh_lazily(softmax_, weights_, scores_, scale, !params_.lazy_references, rescale);
    }
    if (has_output_) output_.scale_rows(rescale);
    if constexpr (kFp8) long_sum_.scale_rows(rescale);
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  Cursor cursor_;
  tile::RingCursor<1> q_cursor_;
  WorkCursor work_cursor_;
  WorkCursor work_at_;
  tile::Turns<Shared::kWarpgroups> turns_;
  TileNote note_{};          // of the tile whose scores came last
  bool has_output_ = false;  // whether any of this item's P V has started

  tile::Operand<T, Shared::kHeadDim> queries_{};
  Scores scores_{};
  Weights weights_{};
  tile::Accumulator<Shared::kValueDim> output_{};
  tile::Softmax<T> softmax_{};

  bool chose_[tile::kThreadRows] = {true, true};  // the noted tile; only unions change it

  // Only for ALiBi.
  float alibi_slopes_[tile::kThreadRows]{};
  tile::Ramp ramp_{};  // of the noted tile

  // Only FP8 changes these.
  float input_scales_[tile::kThreadRows] = {1, 1};
  typename Shared::LongSum long_sum_;
};

}  // namespace foveal::gpu::dense
