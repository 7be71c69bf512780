// A consumer warpgroup: takes at most one tile of rows from each work item, and only the tiles of
// keys that those rows see. It waits for no other warpgroup but through the rings.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/cluster.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/forward/sm90/dense/epilogue.cuh"
#include "kernels/forward/sm90/dense/warp_rows.cuh"
#include "kernels/forward/sm90/medium/cluster_merge.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/storage.cuh"
#include "tile/dropout.cuh"
#include "tile/fragments.cuh"
#include "tile/lazy_softmax.cuh"
#include "tile/logits.cuh"
#include "tile/masks.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/row_totals.cuh"
#include "tile/store.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Params& params, Shared& shared, int consumer_warp)
      : params_(params), shared_(shared), warp_(consumer_warp) {}

  FOVEAL_DEVICE void run() {
    if (params_.mask_summary.visible.words != nullptr) arch::wait_for_previous_kernel();
    for (;; shared_.work_ring.release(work_at_.take())) {
      shared_.work_ring.wait_full(work_at_);
      if (!work().exists()) break;
      row_tile_ = warp_ / tile::kWarpgroupWarps - seats().first_warpgroup;
      if (row_tile_ < 0) row_tile_ += Shared::kWarpgroups;
      const bool is_seated = row_tile_ < seats().row_tiles;
      const bool sees = skip_tiles();
      if (!is_seated) continue;
      const int slot = attend(sees);
      if (params_.plan.splits > 1 && !merge_splits()) [[unlikely]]
        return;
      store(slot);
      if (params_.plan.splits > 1) return;
      if (!noted(Note::kLast)) skip_tiles();
    }
    if (params_.plan.splits > 1) meet_cluster();
  }

 private:
  using T = typename Shared::Element;
  using Cursor = tile::RingCursor<Shared::kStages>;
  using Weights = tile::Operand<T, kTileKeys>;
  // Logits that have risen tend to do so again, so after that this many tiles look at their
  // maximum first.
  static constexpr int kWaryTiles = 3;

  [[nodiscard]] FOVEAL_DEVICE const Work& work() const { return shared_.work[work_at_.slot]; }
  [[nodiscard]] FOVEAL_DEVICE const auto& seats() const { return shared_.seats[work_at_.slot]; }

  [[nodiscard]] FOVEAL_DEVICE dense::WarpRows rows() const {
    const int seated_warp = row_tile_ * tile::kWarpgroupWarps + warp_ % tile::kWarpgroupWarps;
    return {params_, work(), shared_.row_places,
            shared_.mask_rows + (warp_ - seated_warp) * tile::kWarpRows, seated_warp};
  }

  [[nodiscard]] FOVEAL_DEVICE bool noted(std::uint32_t flags) const {
    return (flags_ & flags) != 0;
  }

  FOVEAL_DEVICE void await_stage() {
    shared_.kv_ring.wait_full(at_);
    flags_ = reinterpret_cast<const std::uint8_t*>(&shared_.notes[at_.slot].flags)[row_tile_];
    first_key_ = shared_.notes[at_.slot].first_key;
  }

  // Goes past the item's tiles, and returns whether it stopped at one that these rows see.
  FOVEAL_DEVICE bool skip_tiles() {
    do {
      await_stage();
      if (noted(Note::kSees)) return true;
      if constexpr (Shared::kValuesApart) {
        shared_.value_ring.wait_full(at_);  // or the release could count for the lap before
        shared_.value_ring.release(at_);
      }
      shared_.kv_ring.release(at_.take());
    } while (!noted(Note::kLast));
    return false;
  }

  // Returns the slot of these rows.
  FOVEAL_DEVICE int attend(bool sees) {
    const auto queries_at = seats().queries_of(row_tile_);
    const int slot = tile::uniform(queries_at.slot);
    if (!Shared::kBiased && params_.mask_summary.visible.words != nullptr) rows().find_mask_rows();
    if constexpr (Shared::kDropout) find_dropout_words();
    softmax_.reset();
    output_ = {};
    tile::pin(output_);
    shared_.row_ring.wait_empty(queries_at);  // a parity cannot tell this lap from the last but one
    shared_.row_ring.wait_full(queries_at);
    if (sees) attend_to_tiles(slot);
    tile::pin(output_);  // or the compiler carries a second copy, as integers
    return slot;
  }

  // A turn on the tensor cores is one tile's Q K^T and the P V of the tile before.
  FOVEAL_DEVICE void attend_to_tiles(int row_slot) {
    arch::wgmma_fence();
    start_scores(row_slot, tile::uniform(at_.slot));
    tile::await_product<0>(scores_);
    const float first_scale = finish_logits();
    Cursor earlier = at_.take();
    shared_.kv_ring.release(earlier);
    float unused[tile::kThreadRows];
    softmax_.weigh(weights_, scores_, first_scale, unused);
    drop_weights();
    while (noted(Note::kSeesNext)) {
      const int stage = tile::uniform(at_.slot);
      await_stage();
      const int value_stage = await_values(earlier);
      begin_turn();
      start_scores(row_slot, stage);
      start_output(value_stage);
      tile::await_product<1>(scores_);
      const float scale = finish_logits();
      if constexpr (Shared::kValuesApart) shared_.kv_ring.release(at_);
      finish_output(earlier);
      earlier = at_.take();
      if constexpr (!Shared::kValuesApart) shared_.kv_ring.release(earlier);
      weigh(scale);
      drop_weights();
    }
    // Its keys are still to be used, or skipped.
    if constexpr (!Shared::kValuesApart) shared_.kv_ring.wait_full(at_);
    const int value_stage = await_values(earlier);
    begin_turn();
    start_output(value_stage);
    finish_output(earlier);
    arch::sync_warp();  // or ptxas takes the warp for divergent, and uses no uniform registers
  }

  // Returns the stage with the V of the tile whose K was at `earlier`.
  FOVEAL_DEVICE int await_values(Cursor earlier) {
    if constexpr (Shared::kValuesApart) shared_.value_ring.wait_full(earlier);
    return tile::uniform(Shared::kValuesApart ? earlier.slot : at_.slot);
  }

  FOVEAL_DEVICE void weigh(float scale) {
    if (wary_tiles_ == 0 && tile::weigh_in_place(softmax_, weights_, scores_, scale)) [[likely]]
      return;
    float rescale[tile::kThreadRows];
    tile::weigh_lazily(softmax_, weights_, scores_, scale, params_.exact_maximum, rescale);
    if (arch::any_lane(params_.exact_maximum || rescale[0] != 1 || rescale[1] != 1)) {
      output_.scale_rows(rescale);
      wary_tiles_ = kWaryTiles;
    } else if (wary_tiles_ > 0) {
      --wary_tiles_;
    }
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t* dropout_words() const {
    return shared_.dropout_words + warp_ * tile::kWarpRows;
  }

  FOVEAL_DEVICE void find_dropout_words() const {
    const int row = tile::lane_index() % 2;
    const dense::RowPlace own = rows().place(row);
    const DropoutWords words =
        params_.problem.dropout.seed().queries(work().sequence_idx, own.head);
    arch::sync_warp();
    if (tile::lane_index() % tile::kRowLanes < 2)
      dropout_words()[tile::fragment_row(row)] = words[work().first_query + own.token];
    arch::sync_warp();
  }

  FOVEAL_DEVICE void drop_weights() {
    if (!Shared::kDropout) return;
    const tile::RowWords words{
        {dropout_words()[tile::fragment_row(0)], dropout_words()[tile::fragment_row(1)]}};
    tile::KeptWeights(params_.problem.dropout, words, shared_.dropout_keys, first_key_)
        .drop(weights_);
  }

  FOVEAL_DEVICE void begin_turn() {
    tile::pin(output_);
    tile::pin<0, Weights::kSteps>(weights_);
    arch::wgmma_fence();
  }

  FOVEAL_DEVICE void start_scores(int row_slot, int stage) {
    tile::multiply_transposed(scores_, shared_.rows[row_slot], shared_.keys[stage]);
    arch::wgmma_commit();
  }

  FOVEAL_DEVICE void start_output(int stage) {
    tile::multiply<0, Weights::kSteps>(output_, weights_, shared_.values[stage], true);
    arch::wgmma_commit();
  }

  FOVEAL_DEVICE void finish_output(Cursor earlier) {
    tile::await_product<0>(output_);
    tile::pin<0, Weights::kSteps>(weights_);
    if constexpr (Shared::kValuesApart) shared_.value_ring.release(earlier);
  }

  // Returns the factor that the scores still lack.
  FOVEAL_DEVICE float finish_logits() {
    float scale = params_.scale.outer;
    const auto transform = [&] {
      if (params_.transforms_scores) [[unlikely]]
        scale =
            tile::to_logits(scores_, params_.scale, params_.scale.capped(), false, tile::NoPlace{});
    };
    if constexpr (Shared::kBiased) {
      transform();
      if (noted(Note::kMasked)) {
        add_bias(scale);
        scale = 1;
      }
    }
    if (!noted(Note::kPlain)) [[unlikely]] {
      if constexpr (!Shared::kBiased) transform();
      if (!noted(Note::kInRange) || noted(Shared::kHides)) hide_keys();
    }
    return scale;
  }

  FOVEAL_DEVICE void hide_keys() {
    const bool masked = noted(Shared::kHides);
    tile::VisibleRows visible =
        rows().visible(first_key_, !noted(Note::kInRange), !Shared::kBiased && masked);
    if (Shared::kBiased && masked) {
#pragma unroll
      for (auto& row : visible.rows)
        row.intersect(summary_row(params_, work(), params_.mask_summary.seen), first_key_);
    }
    tile::hide(scores_, visible);
  }

  FOVEAL_DEVICE void add_bias(float scale) {
    auto& bias = shared_.bias[at_.slot][row_tile_];
#pragma unroll
    for (int step = 0; step < Weights::kSteps; ++step) {
      std::uint32_t words[4];
      arch::load_matrices(words, bias.fragment(rows().first_row(), step));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& logit = scores_.values[8 * step + i];
        logit = arch::fma(logit, scale, tile::unpack<T>(words[i / 2], i % 2));
      }
    }
    tile::pin(scores_);  // the loads must be over before the slot is released
  }

  [[nodiscard]] FOVEAL_DEVICE tile::RowTotals total_rows() const {
    tile::RowTotals totals = tile::total_rows(
        softmax_, params_.problem, [&] { return rows().place(tile::RowTotals::own_row()).head; },
        1);
    if constexpr (Shared::kDropout) {
      for (float& factor : totals.factors) factor *= params_.problem.dropout.gain;
    }
    return totals;
  }

  FOVEAL_DEVICE void store(int slot) {
    const tile::RowTotals totals = total_rows();
    if (params_.staged_output) [[likely]] {
      tile::stage<T>(shared_.rows[slot], rows().first_row(), output_, 0, totals.factors);
      arch::fence_async_proxy();
    } else if (params_.problem.outputs.out.dtype != DType::float32) {
      dense::store_from_registers<T>(rows(), output_, totals.factors);
    } else {
      dense::store_from_registers<float>(rows(), output_, totals.factors);
    }
    arch::sync_warp();
    if (arch::elect_one()) arch::arrive(shared_.staged[slot]);
    dense::store_row_outputs(rows(), totals);
  }

  FOVEAL_DEVICE static void meet_cluster() {
    arch::arrive_at_cluster();
    arch::wait_for_cluster();
  }

  // Returns whether this warp has its rows to store.
  FOVEAL_DEVICE bool merge_splits() {
    if (!noted(Note::kLast)) skip_tiles();
    meet_cluster();
    return merge_in_cluster(params_, shared_, rows().warp, softmax_, output_);
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  int row_tile_ = 0;  // this warpgroup's, of the item
  tile::RingCursor<Shared::kWorkSlots> work_at_;
  Cursor at_;
  int first_key_ = 0;
  int wary_tiles_ = params_.exact_maximum ? kWaryTiles : 0;
  std::uint32_t flags_ = 0;  // of the latest note

  tile::Accumulator<kTileKeys> scores_{};
  Weights weights_{};
  tile::Accumulator<Shared::kWidth> output_{};
  tile::OnlineSoftmax softmax_{};
};

}  // namespace foveal::gpu::medium
