// A consumer warpgroup: one tile of each work item, from its queries to the stored output.
//
// It does one thing at a time, and the other two warpgroups fill the gaps. That leaves registers
// for Q, which halves the scores' demand on shared memory. In a tile of several parts, each warp
// hides the pieces that its part did not choose.
//
// Time it after any edit. If ptxas puts the two rows' intercepts in one register bank, the
// softmax's FFMAs lose their `.reuse`, and the kernel is 12% slower wherever L2 is not the limit.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "kernels/forward/sm90/block_sparse/storage.cuh"
#include "kernels/forward/sm90/block_sparse/warp_rows.cuh"
#include "tile/fp8_softmax.cuh"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/long_sum.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/row_chunks.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Params& params, Shared& shared, int consumer_warp)
      : params_(params), shared_(shared), warp_(consumer_warp) {}

  FOVEAL_DEVICE void run() {
    QueryChunks arriving = start_next_item();
    while (rows().work.exists()) {
      arriving.to_operand(queries_);
      softmax_.reset();
      output_ = {};
      long_sum_.reset();
      steps_ = 0;
      exact_ = true;
      for (Note note = await_step(); ++notes_read_, !note.has(Note::kEnd);) note = take_step(note);

      // The next queries travel while this output is stored.
      const WorkCursor item = work_at_;
      const WarpRows item_rows = rows();
      arriving = start_next_item();
      if constexpr (kFp8) long_sum_.add_to(output_, shared_.long_sums[warpgroup()]);
      item_rows.template store<T>(output_, softmax_);
      shared_.work_ring.release(item);
    }
  }

 private:
  using T = typename Shared::Element;
  using Cursor = tile::RingCursor<Shared::kSlots>;
  using WorkCursor = tile::RingCursor<Shared::kWorkSlots>;
  using Scores = tile::Accumulator<kStepKeys>;
  using Weights = tile::Operand<tile::Weight<T>, kStepKeys>;
  using Queries = tile::Operand<T, Shared::kHeadDim>;
  using QueryChunks = tile::RowChunks<T, Shared::kHeadDim>;
  static constexpr bool kFp8 = Shared::kFp8;
  static constexpr int kSteps = Weights::kSteps;

  [[nodiscard]] FOVEAL_DEVICE WarpRows rows() const {
    return {params_, shared_.work[work_at_.slot], warp_};
  }

  FOVEAL_DEVICE QueryChunks start_next_item() {
    work_at_ = work_cursor_.take();
    shared_.work_ring.wait_full(work_at_);
    if (!rows().work.exists()) return {};
    if constexpr (kFp8) rows().load_input_scales(input_scales_);
    return rows().template load_queries<T, Shared::kHeadDim>();
  }

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp_ / tile::kWarpgroupWarps; }
  [[nodiscard]] FOVEAL_DEVICE int tile_warp() const { return warp_ & (kTileWarps - 1); }

  [[nodiscard]] FOVEAL_DEVICE auto& mail() const {
    return shared_.queues[warpgroup()][notes_read_ % Shared::kNotes];
  }

  [[nodiscard]] FOVEAL_DEVICE int mail_parity() const {
    return static_cast<int>(notes_read_ / Shared::kNotes % 2);
  }

  FOVEAL_DEVICE static Cursor slot_of(Note note) {
    return {note.slot(), note.bits & Note::kOddLap};
  }

  // Returns the next note, once its keys have landed.
  FOVEAL_DEVICE Note await_step() {
    arch::wait(mail().posted, mail_parity());
    const Note note{tile::uniform(mail().note.bits)};
    if (!note.has(Note::kEnd)) shared_.kv_ring.wait_full(slot_of(note));
    return note;
  }

  // The same without waiting, which could deadlock while a slot is held. If the step is not ready,
  // the note says kEnd.
  FOVEAL_DEVICE Note peek_step() {
    const bool posted = arch::has_completed(mail().posted, mail_parity());
    const Note note{posted ? mail().note.bits : Note::kEnd};
    const Cursor at = slot_of(note);
    const bool landed = arch::has_completed(shared_.kv_ring.full[at.slot], at.lap_parity);
    // Lanes must agree, and each must have seen the barriers itself.
    return {arch::any_lane(!posted || !landed) ? Note::kEnd : tile::uniform(note.bits)};
  }

  // Returns the next note.
  FOVEAL_DEVICE Note take_step(Note note) {
    const Cursor at = slot_of(note);
    auto& slot = shared_.slots[at.slot];
    Scores scores;
    tile::pin<0, Queries::kSteps>(queries_);
    arch::wgmma_fence();
    tile::multiply_transposed(scores, queries_, slot.k);
    arch::wgmma_commit();
    tile::await_product<0>(scores);

    if constexpr (kFp8) softmax_.set_earlier_tiles(steps_);
    Weights weights;
    if (exact_) [[unlikely]] {
      if (note.is_idle(tile_warp())) {
        weigh_nothing(weights);
      } else {
        if constexpr (kFp8) softmax_.allow_falls();
        weigh_exactly(weights, scores, note);
      }
    } else if (!try_weigh(weights, scores, note)) [[unlikely]] {
      // Weights of 16 bits have taken the scores' registers.
      if constexpr (!kFp8) tile::multiply_transposed_in_warp(scores, queries_, slot.k);
      weigh_exactly(weights, scores, note);
    }

    if constexpr (kFp8) {
      constexpr int kRunSteps = tile::kFp8RunKeys / kStepKeys;
      const bool starts_run = (steps_ & (kRunSteps - 1)) == 0 && steps_ > 0;
      ++steps_;
      if (starts_run) [[unlikely]] {
        long_sum_.absorb(output_, shared_.long_sums[warpgroup()]);
        output_ = {};
        softmax_.watch();
      }
    }

    tile::pin(output_);
    tile::pin<0, kSteps>(weights);
    arch::wgmma_fence();
    tile::multiply<0, kSteps>(output_, weights, slot.v, true);
    arch::wgmma_commit();
    const Note next = peek_step();
    tile::await_product<0>(output_);
    shared_.kv_ring.release(at);
    return next.has(Note::kEnd) ? await_step() : next;
  }

  FOVEAL_DEVICE void hide(Scores& scores, Note note) const {
    if (note.is_partial()) rows().hide_unchosen(scores, shared_.choices[note.slot()]);
    if (note.has(Note::kEdge)) rows().template hide<kFp8>(scores, shared_.steps[note.slot()]);
  }

  // Zeros that ptxas could see would not share the scores' registers.
  FOVEAL_DEVICE static void weigh_nothing(Weights& weights) {
    weights = {};
    tile::pin<0, kSteps>(weights);
  }

  FOVEAL_DEVICE bool try_weigh(Weights& weights, Scores& scores, Note note) {
    if (note.hides_scores()) [[unlikely]] {
      if (note.is_idle(tile_warp())) {
        weigh_nothing(weights);
        return true;
      }
      hide(scores, note);
    }
    float sums[tile::kThreadRows];
    const float slope = params_.scale.outer_log2;
    softmax_.template try_weigh<0, kSteps>(weights, scores, tile::Unchanged{},
                                           {slope * input_scales_[0], slope * input_scales_[1]},
                                           sums);
    if (arch::any_lane(softmax_.template is_suspect<T>(sums[0]) ||
                       softmax_.template is_suspect<T>(sums[1]))) [[unlikely]] {
      if (softmax_.rejects(weights, sums, [](int) { return true; })) return false;
    }
    softmax_.add(sums);
    return true;
  }

  FOVEAL_DEVICE void weigh_exactly(Weights& weights, Scores& scores, Note note) {
    if constexpr (kFp8) scores.scale_rows(input_scales_);
    const float scale =
        tile::to_logits(scores, params_.scale, params_.scale.capped(), false, tile::NoPlace{});
    hide(scores, note);
    float rescale[tile::kThreadRows];
    softmax_.weigh(weights, scores, scale, rescale);
    output_.scale_rows(rescale);
    if constexpr (kFp8) long_sum_.scale_rows(rescale);
    exact_ = params_.always_exact || !softmax_.has_usable_references([](int) { return true; });
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  WorkCursor work_cursor_;
  WorkCursor work_at_;
  unsigned notes_read_ = 0;
  bool exact_ = true;  // whether the next step must find its rows' maxima

  Queries queries_{};
  tile::Accumulator<Shared::kHeadDim> output_{};
  tile::Softmax<T> softmax_{};

  // Only FP8 changes these.
  float input_scales_[tile::kThreadRows] = {1, 1};
  typename Shared::LongSum long_sum_;
  int steps_ = 0;
};

}  // namespace foveal::gpu::block_sparse
