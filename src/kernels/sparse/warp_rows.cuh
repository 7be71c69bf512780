// What a consumer warp's 16 rows stand for in a work item: their queries, keys and results.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/views.h"
#include "kernels/sparse/layout.h"
#include "kernels/sparse/params.h"
#include "kernels/sparse/steps.h"
#include "kernels/sparse/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/row_totals.cuh"
#include "tile/softmax.cuh"
#include "tile/store.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::sparse {

struct WarpRows {
  const Params& params;
  const Work& work;
  int warp;  // among the consumers

  template <class T, int Columns>
  FOVEAL_DEVICE void load_queries(tile::Operand<T, Columns>& queries) const {
    load_rows(queries, problem().q, problem().head_dim);
  }

  // What turns each row's FP8 scores into real ones.
  FOVEAL_DEVICE void load_input_scales(float (&scales)[tile::kThreadRows]) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      scales[row] = problem().k_scale.at(work.batch, 0, work.kv_head) *
                    problem().q_scale.at(work.batch, 0, head(row));
    }
  }

  FOVEAL_DEVICE void hide_unchosen(tile::Accumulator<kStepKeys>& scores, Choices choices) const {
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      if ((choices.warps[i / (kPieceKeys / 2)] >> warp & 1) == 0) scores.values[i] = -kInfinity;
    }
  }

  // A short piece's keys are its last columns, or in FP8 its first.
  template <bool Fp8>
  FOVEAL_DEVICE void hide(tile::Accumulator<kStepKeys>& scores, const Step& step) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      // A spare row's query is zero. Letting it see keys keeps it off the slow path.
      const int own = token(row);
      const bool spare = own == Work::kNoToken;
      const int begin = spare ? 0 : work.sight.begin + own;
      int end = spare ? kMaxKeys : work.sight.end + own;
      if (own >= work.sight.live_tokens) end = 0;
#pragma unroll
      for (int index = 0; index < kStepPieces; ++index) {
        const Piece piece = step.pieces[index];
        const int piece_end = piece.first_key() + piece.keys();
        const int first =
            (Fp8 ? piece.first_key() : piece_end - kPieceKeys) + tile::fragment_column();
        const int low = std::max(begin, piece.first_key()) - first;
        const int high = std::min(end, piece_end) - first;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = i / 2 * 8 + i % 2;
          if (column < low || column >= high) scores.at(row, 2 * index + i / 2, i % 2) = -kInfinity;
        }
      }
    }
  }

  template <class T, int Columns>
  FOVEAL_DEVICE void store(tile::Accumulator<Columns>& output,
                           const tile::OnlineSoftmax& softmax) const {
    const SoftmaxOutputs& outputs = problem().outputs;
    const int own_row = tile::RowTotals::own_row();
    const tile::RowTotals totals = tile::total_rows<T>(
        softmax, problem(), [&] { return head(own_row); },
        sizeof(T) == 1 ? problem().v_scale.at(work.batch, 0, work.kv_head) : 1);
    if (token(own_row) != Work::kNoToken) {
      totals.store(outputs, work.batch, token(own_row), head(own_row));
    }
    output.scale_rows(totals.factors);
    if constexpr (sizeof(T) > 1) {
      if (params.coarse.output != nullptr) add_coarse_term<T>(output);
    }
    tile::with_writable_elements(outputs.out.data, outputs.out.dtype, [&](auto* data) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        if (token(row) == Work::kNoToken) continue;
        tile::store_row(data + offset(outputs.out, row), problem().value_dim, output, row, 1);
      }
    });
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE const AttentionProblem& problem() const {
    return params.layout.problem;
  }

  [[nodiscard]] FOVEAL_DEVICE int item_row(int thread_row) const {
    return warp * tile::kWarpRows + tile::fragment_row(thread_row);
  }

  [[nodiscard]] FOVEAL_DEVICE int token(int thread_row) const {
    return work.tokens[item_row(thread_row)];
  }

  [[nodiscard]] FOVEAL_DEVICE int head(int thread_row) const {
    const int place = work.first_row[warp] + tile::fragment_row(thread_row);
    return work.first_head[warp] + place % params.layout.packed_heads;
  }

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Rows& rows, int thread_row) const {
    return rows.strides.offset(work.batch, token(thread_row), head(thread_row));
  }

  template <class T, int Columns>
  FOVEAL_DEVICE void load_rows(tile::Operand<T, Columns>& target, const Rows& rows,
                               int width) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      tile::load_row(target, row, static_cast<const T*>(rows.data) + offset(rows, row),
                     token(row) == Work::kNoToken ? 0 : width);
    }
  }

  // A video's part has one head.
  template <class T, int Columns>
  FOVEAL_DEVICE void add_coarse_term(tile::Accumulator<Columns>& output) const {
    const int width = problem().value_dim;
    tile::Operand<T, Columns> gates;
    if (params.coarse.gate.data != nullptr) {
      load_rows(gates, params.coarse.gate, width);
    } else {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) gates.set(i % 2, i / 2, 1, 1);
    }
    const std::int64_t unit = std::int64_t{work.batch} * problem().heads + work.first_head[warp];
    const float* const coarse = params.coarse.output + tile::fragment_column() +
                                (unit * problem().blocks.rows + work.block_row[warp]) * width;
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      tile::Vector<float, 2> pair{};
      if (8 * group < width) pair = tile::load_vector<2>(coarse + 8 * group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        output.at(i / 2, group, i % 2) += pair.elements[i % 2] * gates.at(i / 2, group, i % 2);
      }
    }
  }
};

}  // namespace foveal::gpu::sparse
