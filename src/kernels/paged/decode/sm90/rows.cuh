// The query heads of one KV head, as a warp's 16 rows: their softmax and their sums of values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "kernels/paged/decode/sm90/params.h"
#include "kernels/paged/decode/sm90/steps.cuh"
#include "kernels/paged/decode/sm90/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/logit_scale.h"
#include "tile/logits.cuh"
#include "tile/products.cuh"
#include "tile/row_result.cuh"
#include "tile/shared_tile.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm90 {

// A lane holds the same 16-byte chunks of its queries as of its keys, so both come in wide loads.
// It has two neighbours from each panel, which keeps the keys of one load in different banks.
FOVEAL_DEVICE int first_chunk() { return tile::lane_index() % tile::kRowLanes * 2; }

// Spare rows repeat the last, and spare channels are zeros.
template <int HeadDim>
struct LoadedQueries {
  static constexpr int kChunks = HeadDim / 8 / tile::kRowLanes;

  arch::Bytes16 chunks[tile::kThreadRows][kChunks] = {};

  FOVEAL_DEVICE LoadedQueries(const Params& params, const Role& role) {
    const int first_channel = 8 * first_chunk();
    const int channels = role.scouts() ? 0 : params.head_dim - first_channel;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const unsigned head =
          role.kv_head * params.group + std::min(tile::fragment_row(row), params.group - 1);
      const auto* const query = reinterpret_cast<const arch::Bytes16*>(
          static_cast<const std::uint16_t*>(params.q.data) + first_channel +
          params.q.strides.offset(0, static_cast<unsigned>(role.token), head));
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int chunk = i / 2 * tile::kPanelChunks + i % 2;
        if (8 * chunk < channels) chunks[row][i] = query[chunk];
      }
    }
  }
};

template <class T, int HeadDim>
class WarpRows {
 public:
  // `all_bits` is ~0. Without an instruction between, ptxas leaves the queries' words where they
  // were loaded, and gathers them anew for every product.
  FOVEAL_DEVICE WarpRows(const LoadedQueries<HeadDim>& loaded, std::uint32_t all_bits) {
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        queries_.steps[i / 2][2 * (i % 2) + row] =
            arch::choose_bits(all_bits, loaded.chunks[row][i / 4].words[i % 4], 0);
      }
    }
    softmax_.reset();
  }

  template <class Wait>
  FOVEAL_DEVICE void attend(Step<HeadDim>& step, Span keys, const tile::LogitScale& scale,
                            const Wait& await_values) {
    Scores scores = score(step.k);
    const float factor = tile::to_logits(scores, scale, scale.capped(), false, tile::NoPlace{});
    const std::uint32_t visible =
        (arch::shift_left(~0U, keys.begin) & ~arch::shift_left(~0U, keys.end)) >>
        tile::fragment_column();
#pragma unroll
    for (int i = 0; i < Scores::kValues; ++i) {
      if ((visible >> (i / 4 * 8 + i % 2) & 1) == 0) scores.values[i] = -kInfinity;
    }
    Weights weights;
    float rescale[tile::kThreadRows];
    softmax_.weigh(weights, scores, factor, rescale);
    out_.scale_rows(rescale);
    // These need no V, though ptxas may still move some of their work past the wait.
    tile::pin<0, Weights::kSteps>(weights);
    tile::pin(out_);
    await_values();
    add_values(weights, step.v, keys);
  }

  FOVEAL_DEVICE void store(PartialRow<HeadDim>* rows) const {
#pragma unroll
    for (int i = 0; i < tile::kThreadRows * HeadDim / 8; ++i) {
      const int row = i % 2;
      const int group = i / 2;
      tile::store_vector<2>(
          rows[tile::fragment_row(row)].values + 8 * group + tile::fragment_column(),
          {{out_.at(row, group, 0), out_.at(row, group, 1)}});
    }
    const tile::RowResult own = softmax_.own_row();
    const int row = tile::lane_index() % tile::kRowLanes;
    if (row < tile::kThreadRows)
      rows[tile::fragment_row(row)].statistics = {own.reference, own.sum};
  }

 private:
  using Scores = tile::Accumulator<kStepKeys>;
  using Weights = tile::Operand<T, kStepKeys>;
  static constexpr int kChunks = LoadedQueries<HeadDim>::kChunks;

  FOVEAL_DEVICE Scores score(StepTile<HeadDim>& keys) const {
    Scores scores{};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const arch::Bytes16* const first = keys.chunk(tile::fragment_row(0), first_chunk() + i % 2) +
                                         i / 2 * kStepKeys * tile::kPanelChunks;
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 8) {
        const arch::Bytes16 bits = arch::load_shared(first + key * tile::kPanelChunks);
        float* const sums = scores.values + key / 2;
        arch::mma<T>(sums, queries_.steps[2 * i], bits.words[0], bits.words[1]);
        arch::mma<T>(sums, queries_.steps[2 * i + 1], bits.words[2], bits.words[3]);
      }
    }
    return scores;
  }

  // A hidden slot may hold NaN, so the nearest visible key stands in for it, with its weight of 0.
  FOVEAL_DEVICE void add_values(const Weights& weights, StepTile<HeadDim>& values, Span keys) {
    const int lane = tile::lane_index();
#pragma unroll
    for (int step = 0; step < Weights::kSteps; ++step) {
      const int key = std::min(std::max(16 * step + lane % 16, keys.begin), keys.end - 1);
#pragma unroll
      for (int chunk = 0; chunk < HeadDim / 8; chunk += 2) {
        std::uint32_t words[4];
        arch::load_transposed_matrices(
            words, values.chunk(key, chunk % tile::kPanelChunks + lane / 16) +
                       chunk / tile::kPanelChunks * kStepKeys * tile::kPanelChunks);
        arch::mma<T>(out_.values + 4 * chunk, weights.steps[step], words[0], words[1]);
        arch::mma<T>(out_.values + 4 * chunk + 4, weights.steps[step], words[2], words[3]);
      }
    }
  }

  tile::Operand<T, HeadDim> queries_;
  tile::OnlineSoftmax softmax_;
  tile::Accumulator<HeadDim> out_{};
};

}  // namespace foveal::gpu::paged::decode::sm90
