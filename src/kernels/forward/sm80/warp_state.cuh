// A warp's rows while the keys go by: their softmax, and their sums of values.
//
// Weights are taken against an old maximum, so each tile must show that they stay in range before
// it adds to the output. One way is to find them all, and look at their sum, but the warp then has
// no product under way during the exponentials. With dequantized keys, weights are bf16, which has
// the range for another: they are all lowered by some bits, so that the signs of their exponents
// tell, and are found late, among the instructions of the second product.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/products.cuh"
#include "kernels/forward/sm80/queries.cuh"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/forward/sm80/visibility.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/dropout.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/key_scales.cuh"
#include "tile/logits.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

// By which late weights are lowered, and with them their sums and the output.
inline constexpr int kHeadroomBits = 14;

// A cache's scales for a tile's keys. Lane l holds those of keys l and l + 32.
struct KeyScales {
  float halves[2];

  FOVEAL_DEVICE KeyScales(const Scales& scales, const PagedBatch& batch, const Work& work,
                          const Note& note) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = note.first_keys[2 * half] + tile::lane_index();
      halves[half] = 0;
      if ((note.present.halves[half] >> tile::lane_index() & 1) == 0) continue;
      halves[half] = scales.at(batch.page(work.kv_batch, batch.column_of(key)), batch.slot_of(key),
                               work.kv_head);
    }
  }

  // The whole warp calls it.
  [[nodiscard]] FOVEAL_DEVICE float at(int group, int side) const {
    return arch::shuffle(halves[group / 4], group % 4 * 8 + tile::fragment_column() + side);
  }

  [[nodiscard]] FOVEAL_DEVICE tile::Vector<float, 4> of_step(int step) const {
    return {{at(2 * step, 0), at(2 * step, 1), at(2 * step + 1, 0), at(2 * step + 1, 1)}};
  }
};

template <class S>
class WarpState {
 public:
  // A tile between its two products.
  struct Weighed {
    typename S::Weights weights;
    typename S::Scores scores;  // or exponents, for the weights that are late
  };

  typename S::Output output{};
  tile::OnlineSoftmax softmax[S::kBands]{};
  tile::ValueGain value_gain;  // if the values' scales vary

  FOVEAL_DEVICE WarpState(const Params& params, S& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) softmax[band].reset();
    if constexpr (S::kDequantized) store_references();
  }

  // The loop for dequantized keys has no registers for the references, so they wait in shared
  // memory.
  FOVEAL_DEVICE void recall_references() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      softmax[i / 2].reference[i % 2] = stored_reference(i);
      softmax[i / 2].stale_intercept[i % 2] = softmax[i / 2].reference[i % 2] * -kLog2E;
    }
  }

  // Weights are tried against the old maximum, unless that is known to be unfit. If they fail, call
  // again: there are no registers to keep the scores for that rare case.
  // `meanwhile` is called once the first product is under way.
  template <class Action>
  FOVEAL_DEVICE bool weigh(Weighed& weighed, const Note& note, int flags, const Action& meanwhile) {
    typename S::Scores& scores = weighed.scores;
    score(scores, shared_, places_, warp_, meanwhile);
    if constexpr (S::kDequantized) {
      flags = note.flags;  // so that they hold no register until now
      recall_references();
    }
    const bool exact = exact_;
    float slopes[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      slopes[i] = params_.scale.outer_log2 * (S::kScaled ? row_scale(i) : 1);
      // Found anew, so that it holds no register during the products.
      softmax[i / 2].stale_intercept[i % 2] = softmax[i / 2].reference[i % 2] * -kLog2E;
    }
    if ((flags & Note::kHides) != 0 || params_.adjusts_all || exact) [[unlikely]] {
      float scale = adjust(scores, note, flags);
      if constexpr (S::kDequantized) {
        arch::sync_warp();  // or the compiler keeps the first copies through `adjust`
        recall_references();
      }
      if (exact) scale = move_references(scores, scale);
#pragma unroll
      for (int i = 0; i < kRows; ++i) slopes[i] = scale * kLog2E;
    }
    float sums[kRows];
    bool in_range;
    if constexpr (S::kDequantized) {
      in_range = find_exponents(scores, slopes);
#pragma unroll
      for (int step = 0; step < kEarlySteps; ++step) weigh_step(weighed, step, step == 0, sums);
    } else {
      in_range = exponentiate(weighed.weights, scores, slopes, sums) <=
                 tile::OnlineSoftmax::kLargestWeight<Half>;
    }
    if (arch::any_lane(!exact && !in_range)) [[unlikely]] {
      exact_ = true;
      return false;
    }
    add_sums(sums);
    if (S::kFp8 && params_.pages.scales_vary) [[unlikely]] {
      scale_values(weighed.weights, note);
    }
    if (!S::kScaled && params_.problem.dropout.present()) [[unlikely]] {
      drop(weighed.weights, note);
    }
    return true;
  }

  FOVEAL_DEVICE void add(Weighed& weighed) {
    float sums[kRows];
    add_values(output, weighed.weights, shared_, places_, [&](int step) {
      if (S::kDequantized && step >= kEarlySteps)
        weigh_step(weighed, step, step == kEarlySteps, sums);
    });
    if constexpr (S::kDequantized) add_sums(sums);
  }

 private:
  static constexpr int kRows = S::kThreadRows;
  // Of 16 keys, with late weights: the second product needs some to start on.
  static constexpr int kEarlySteps = 1;

  FOVEAL_DEVICE float row_scale(int i) const {
    return shared_.row_scales[warp_ * S::kWarpRows + tile::fragment_row(i)];
  }

  FOVEAL_DEVICE float& stored_reference(int i) const {
    return shared_.row_references[warp_ * S::kWarpRows + tile::fragment_row(i)];
  }

  FOVEAL_DEVICE void store_references() const {
    arch::sync_warp();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (tile::fragment_column() == 0) stored_reference(i) = softmax[i / 2].reference[i % 2];
    }
    arch::sync_warp();
  }

  // Turns the exponents of 16 keys into weights, and sums those; anew, if `first`.
  FOVEAL_DEVICE static void weigh_step(Weighed& weighed, int step, bool first,
                                       float (&sums)[kRows]) {
#pragma unroll
    for (int word = 0; word < 2 * kRows; ++word) {
      const int i = word / 2;
      const int group = 2 * step + word % 2;
      const float left = arch::exp2(weighed.scores[i / 2].at(i % 2, group, 0));
      const float right = arch::exp2(weighed.scores[i / 2].at(i % 2, group, 1));
      weighed.weights[i / 2].set(i % 2, group, left, right);
      sums[i] = (first && word % 2 == 0 ? left : sums[i] + left) + right;
    }
  }

  FOVEAL_DEVICE void add_sums(const float (&sums)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) softmax[i / 2].partial_sum[i % 2] += sums[i];
  }

  // Turns the scores into exponents, and returns whether all of this thread's are negative.
  FOVEAL_DEVICE bool find_exponents(typename S::Scores& scores,
                                    const float (&slopes)[kRows]) const {
    std::uint32_t signs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float intercept = softmax[i / 2].stale_intercept[i % 2] - kHeadroomBits;
      scores[i / 2].update_row(i % 2,
                               [&](float score) { return arch::fma(score, slopes[i], intercept); });
      signs[i] = ~0U;
#pragma unroll
      for (int own = 0; own < kTileKeys / tile::kRowLanes; ++own)
        signs[i] &= arch::float_bits(scores[i / 2].at(i % 2, own / 2, own % 2));
      signs[0] &= signs[i];
    }
    return signs[0] >> 31 != 0;
  }

  // Returns the factor that then turns the scores into logits.
  FOVEAL_DEVICE float adjust(typename S::Scores& scores, const Note& note, int flags) const {
    float scale = params_.scale.outer;
    if constexpr (S::kScaled) {
#pragma unroll
      for (int band = 0; band < S::kBands; ++band)
        scores[band].scale_rows({row_scale(2 * band), row_scale(2 * band + 1)});
    }
    if (params_.adjusts_all) {
      const bool has_alibi = params_.problem.options.alibi.present();
      if (S::kFp8 && params_.pages.scales_vary) {
        tile::scale_keys<S::kBands>(
            scores, KeyScales(params_.problem.k_scale, params_.pages.batch, shared_.work, note));
      }
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        const auto place = [&](int row, int column) -> tile::ScorePlace {
          const LaneRow<S> own(params_, shared_.work, warp_, tile::fragment_row(2 * band + row));
          return {shared_.work.q_batch, own.token, own.head,
                  note.first_keys[column / kPieceKeys] + column % kPieceKeys};
        };
        scale = tile::to_logits(scores[band], params_.scale, params_.scale.capped(),
                                params_.mask.bias.data != nullptr || has_alibi, place);
      }
      if (has_alibi) add_alibi(scores, note);
    }
    if ((flags & Note::kHides) != 0) hide_keys(scores, params_, shared_, note, warp_);
    return scale;
  }

  FOVEAL_DEVICE void add_alibi(typename S::Scores& logits, const Note& note) const {
    const Work& work = shared_.work;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = warp_ * S::kWarpRows + tile::fragment_row(i);
      const int head = work.first_head + row % params_.plan.packed_heads;
      const int position = work.position + seeing_token(params_, work, row);
      tile::add_alibi(logits[i / 2], i % 2,
                      params_.problem.options.alibi.at(work.sequence_idx, head), [&](int group) {
                        constexpr int kPieceGroups = kPieceKeys / 8;
                        return tile::distances_from(note.first_keys[group / kPieceGroups] -
                                                    position)(group % kPieceGroups);
                      });
    }
  }

  // Returns the sum of all this thread's weights.
  FOVEAL_DEVICE float exponentiate(typename S::Weights& weights, const typename S::Scores& scores,
                                   const float (&slopes)[kRows], float (&sums)[kRows]) const {
    float total = 0;
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) {
      float pair[tile::kThreadRows];
      softmax[band].template try_weigh<0, kTileKeys / 16>(
          weights[band], scores[band], tile::Unchanged{}, {slopes[2 * band], slopes[2 * band + 1]},
          pair);
      sums[2 * band] = pair[0];
      sums[2 * band + 1] = pair[1];
      total += pair[0] + pair[1];
    }
    return total;
  }

  // Moves each row's reference to its maximum. Unlike OnlineSoftmax::weigh it leaves the weights to
  // the usual path: with two sources, ptxas keeps their registers apart from the scores', and
  // spills. `scale` turns the scores into logits; returns what does so afterwards.
  FOVEAL_DEVICE float move_references(typename S::Scores& scores, float scale) {
    float shifts[kRows];
    float factors[kRows];
    bool moved = false;
    bool huge = false;
    bool unfit = false;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      tile::OnlineSoftmax& band = softmax[i / 2];
      const float old = band.reference[i % 2];
      const float top = arch::max(old, arch::rounded_product(scores[i / 2].row_max(i % 2), scale));
      shifts[i] = tile::shift_for(top);
      factors[i] = arch::exp2((old - shifts[i]) * kLog2E);
      band.reference[i % 2] = top;
      band.partial_sum[i % 2] *= factors[i];
      band.stale_intercept[i % 2] = shifts[i] * -kLog2E;
      moved = moved || (top != old && old != -kInfinity);
      huge = huge || arch::abs(shifts[i]) > tile::kLargestFusedShift;
      unfit = unfit || arch::abs(top) > tile::kLargestFusedShift;
    }
    if constexpr (S::kDequantized) store_references();
    exact_ = params_.always_exact || arch::any_lane(unfit);
    if (arch::any_lane(moved)) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) output[i / 2].scale_rows({factors[i], factors[i + 1]});
    }
    // The two ways round differently, so a neighbour must not choose for an invariant row.
    if (!arch::any_lane(huge || params_.problem.batch_invariant)) return scale;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      scores[i / 2].update_row(
          i % 2, [&](float score) { return arch::rounded_product(score, scale) - shifts[i]; });
      softmax[i / 2].stale_intercept[i % 2] = 0;
    }
    return 1;
  }

  FOVEAL_DEVICE void drop(typename S::Weights& weights, const Note& note) const {
    static_assert(kPieceKeys == tile::Operand<typename S::Weight, kTileKeys>::kStepColumns);
    const std::uint32_t* const words = shared_.row_words + warp_ * S::kWarpRows;
#pragma unroll
    for (int piece = 0; piece < kTilePieces; ++piece) {
#pragma unroll
      for (int band = 0; band < S::kBands; ++band) {
        const tile::RowWords rows{
            {words[tile::fragment_row(2 * band)], words[tile::fragment_row(2 * band + 1)]}};
        tile::KeptWeights(params_.problem.dropout, rows, shared_.key_words, note.first_keys[piece])
            .drop(weights[band].steps[piece], 0);
      }
    }
  }

  FOVEAL_DEVICE void scale_values(typename S::Weights& weights, const Note& note) {
    KeyScales scales(params_.problem.v_scale, params_.pages.batch, shared_.work, note);
    const float factor = value_gain.apply<tile::kWarpThreads>(scales.halves);
#pragma unroll
    for (int group = 0; group < kTileKeys / 8; ++group) {
      const float factors[] = {scales.at(group, 0), scales.at(group, 1)};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        auto& band = weights[i / 2];
        band.set(i % 2, group, band.at(i % 2, group, 0) * factors[0],
                 band.at(i % 2, group, 1) * factors[1]);
      }
    }
    if (factor == 1) return;
#pragma unroll
    for (int band = 0; band < S::kBands; ++band) output[band].scale_rows({factor, factor});
  }

  const Params& params_;
  S& shared_;
  int warp_;
  KeptPlaces<S> places_;
  bool exact_ = true;  // the next tile must find its maximum
};

}  // namespace foveal::gpu::forward::sm80
