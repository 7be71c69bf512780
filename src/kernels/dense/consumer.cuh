// A consumer warpgroup: 64 rows of each work item, from scores to the stored output.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/dense/params.h"
#include "kernels/dense/storage.cuh"
#include "kernels/dense/warp_rows.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/softmax.cuh"
#include "tile/turns.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Params& params, Shared& shared, int consumer_warp)
      : params_(params), shared_(shared), warp_(consumer_warp), turns_(warpgroup()) {}

  // A turn on the tensor cores is one tile's P V and the next tile's Q K^T. The next tile may be
  // the first of another item, so the tensor cores do not idle between items.
  FOVEAL_DEVICE void run() {
    if (!start_item()) {
      turns_.await();
      turns_.finish();
      return;
    }
    turns_.await();
    auto k_at = start_scores();
    turns_.pass();
    bool first = true;
    while (true) {
      const TileNote note = finish_scores(k_at);
      weigh(note, first);

      const bool last = (note.flags & TileNote::kLast) != 0;
      const WorkCursor finished_at = work_at_;
      if (last && !start_item()) {
        const auto v_at = take_turn_with_values(first);
        turns_.finish();
        finish_values<0>(v_at);
        store_item(finished_at);
        return;
      }

      const auto v_at = take_turn_with_values(first);
      k_at = start_scores();
      turns_.pass();
      finish_values<1>(v_at);
      if (last) store_item(finished_at);
      first = last;
    }
  }

 private:
  using T = typename Shared::Element;
  using Cursor = tile::RingCursor<Shared::kSlots>;
  using WorkCursor = tile::RingCursor<Shared::kWorkSlots>;
  using Scores = tile::Accumulator<Shared::kTileKeys>;

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp_ / tile::kWarpgroupWarps; }

  [[nodiscard]] FOVEAL_DEVICE WarpRows rows(WorkCursor at) const {
    return {params_, shared_.work[at.slot], warp_};
  }

  // Returns false if there is no more work.
  FOVEAL_DEVICE bool start_item() {
    work_at_ = work_cursor_.take();
    shared_.work_ring.wait_full(work_at_);
    if (!arch::any_lane(shared_.work[work_at_.slot].exists())) return false;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) live_[row] = rows(work_at_).is_live(row);

    shared_.q_ring.wait_full(q_cursor_);
    if constexpr (Shared::kQInRegisters) {
      tile::load(queries_, shared_.q[warpgroup()], warp_ % tile::kWarpgroupWarps * tile::kWarpRows);
      shared_.q_ring.release(q_cursor_.take());
    }
    return true;
  }

  FOVEAL_DEVICE Cursor start_scores() {
    const Cursor at = cursor_.take();
    shared_.kv_ring.wait_full(at);
    if constexpr (Shared::kQInRegisters) {
      tile::multiply_transposed(scores_, queries_, shared_.slots[at.slot].k);
    } else {
      tile::multiply_transposed(scores_, shared_.q[warpgroup()], shared_.slots[at.slot].k);
    }
    return at;
  }

  FOVEAL_DEVICE TileNote finish_scores(Cursor at) {
    TileNote note = shared_.notes[at.slot];
    note.flags = tile::uniform(note.flags);
    tile::await_product<0>(scores_);
    shared_.kv_ring.release_in_cluster(at, params_.plan.cluster_blocks);
    if (!Shared::kQInRegisters && (note.flags & TileNote::kLast) != 0) {
      shared_.q_ring.release(q_cursor_.take());
    }
    return note;
  }

  FOVEAL_DEVICE void weigh(const TileNote& note, bool first) {
    if (params_.tanh_scale != 0) {
#pragma unroll
      for (int i = 0; i < Scores::kValues; ++i) {
        scores_.values[i] = arch::tanh(scores_.values[i] * params_.tanh_scale);
      }
    }
    const bool needs_mask = (note.flags & (TileNote::kEdge | TileNote::kMasked)) != 0;
    if (!first && !needs_mask && !params_.exact_maximum &&
        softmax_.try_weigh<Shared::kPolynomialPeriod>(weights_, scores_, params_.score_scale,
                                                      live_)) {
      return;
    }

    Scores logits;
#pragma unroll
    for (int i = 0; i < Scores::kValues; ++i) {
      logits.values[i] = arch::rounded_product(scores_.values[i], params_.score_scale);
    }
    if (needs_mask) rows(work_at_).mask(logits, note);
    if (first) softmax_.reset();
    float rescale[tile::kThreadRows];
    softmax_.weigh(weights_, logits, rescale);
    if (!first) output_.scale_rows(rescale);
  }

  FOVEAL_DEVICE Cursor take_turn_with_values(bool first) {
    const Cursor at = cursor_.take();
    shared_.kv_ring.wait_full(at);
    turns_.await();
    tile::multiply(output_, weights_, shared_.slots[at.slot].v, !first);
    return at;
  }

  template <int Pending>
  FOVEAL_DEVICE void finish_values(Cursor at) {
    tile::await_product<Pending>(output_);
    shared_.kv_ring.release_in_cluster(at, params_.plan.cluster_blocks);
  }

  FOVEAL_DEVICE void store_item(WorkCursor at) {
    rows(at).store(output_, softmax_, shared_.staging[warp_]);
    shared_.work_ring.release(at);
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  tile::Turns<Shared::kWarpgroups> turns_;
  Cursor cursor_;
  tile::RingCursor<1> q_cursor_;
  WorkCursor work_cursor_;
  WorkCursor work_at_;
  bool live_[tile::kThreadRows]{};  // other rows hold a neighbour's queries, or none

  tile::Operand<T, Shared::kHeadDim> queries_{};
  Scores scores_{};
  tile::Operand<T, Shared::kTileKeys> weights_{};
  tile::Accumulator<Shared::kValueDim> output_{};
  tile::OnlineSoftmax softmax_{};
};

}  // namespace foveal::gpu::dense
