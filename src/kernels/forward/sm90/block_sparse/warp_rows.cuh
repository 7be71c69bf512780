// What a consumer warp's 16 rows stand for in a work item: their queries, keys and results.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/views.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/params.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "kernels/forward/sm90/block_sparse/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fp8_softmax.cuh"
#include "tile/fragments.cuh"
#include "tile/row_chunks.cuh"
#include "tile/row_totals.cuh"
#include "tile/store.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {

struct WarpRows {
  const Params& params;
  const Work& work;
  int warp;  // among the consumers

  template <class T, int Columns>
  [[nodiscard]] FOVEAL_DEVICE tile::RowChunks<T, Columns> load_queries() const {
    return load_rows<T, Columns>(problem().q, problem().head_dim);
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
      const int begin = spare ? 0 : work.sight.window.begin + own;
      int end = spare ? kMaxKeys : work.sight.window.end + own;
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
                           const tile::Softmax<T>& softmax) const {
    const SoftmaxOutputs& outputs = problem().outputs;
    const int own_row = tile::RowTotals::own_row();
    const tile::RowTotals totals = tile::total_rows(
        softmax, problem(), [&] { return head(own_row); },
        sizeof(T) == 1 ? problem().v_scale.at(work.batch, 0, work.kv_head) : 1);
    if (token(own_row) != Work::kNoToken) {
      totals.store(outputs, work.batch, token(own_row), head(own_row));
    }
    output.scale_rows(totals.factors);
    if constexpr (sizeof(T) > 1) {
      if (params.coarse.fine.data != nullptr) store_fine<T>(output);
      if (params.coarse.output != nullptr) add_coarse_term<T>(output);
    }
    tile::with_writable_elements(outputs.out.data, outputs.out.dtype, [&](auto* data) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        auto* const target = data + offset(outputs.out, row);
        const int width = width_of(row, problem().value_dim);
        if constexpr (sizeof(*data) == 2) {
          tile::store_chunks(target, width, output, row);
        } else {
          tile::store_row(target, width, output, row, 1);
        }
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

  [[nodiscard]] FOVEAL_DEVICE int width_of(int thread_row, int width) const {
    return token(thread_row) == Work::kNoToken ? 0 : width;
  }

  template <class T, int Columns>
  [[nodiscard]] FOVEAL_DEVICE tile::RowChunks<T, Columns> load_rows(const Rows& rows,
                                                                    int width) const {
    tile::RowChunks<T, Columns> chunks;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      chunks.load(row, static_cast<const T*>(rows.data) + offset(rows, row), width_of(row, width));
    }
    return chunks;
  }

  template <class T, int Columns>
  FOVEAL_DEVICE void store_fine(const tile::Accumulator<Columns>& output) const {
    const Rows& fine = params.coarse.fine;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      tile::store_chunks(static_cast<T*>(fine.data) + offset(fine, row),
                         width_of(row, problem().value_dim), output, row);
    }
  }

  // A video's part has one head.
  template <class T, int Columns>
  FOVEAL_DEVICE void add_coarse_term(tile::Accumulator<Columns>& output) const {
    const int width = problem().value_dim;
    // The lanes hold one copy of the coarse row between them, which travels with the gates.
    constexpr int kRunColumns = 2 * tile::kWarpThreads;
    const float* const coarse =
        params.coarse.row(problem(), work.batch, work.first_head[warp], work.block_row[warp]);
    tile::Vector<float, 2> pairs[Columns / kRunColumns]{};
#pragma unroll
    for (int run = 0; run < Columns / kRunColumns; ++run) {
      const int column = run * kRunColumns + 2 * tile::lane_index();
      if (column < width) pairs[run] = tile::load_vector<2>(coarse + column);
    }
    tile::Operand<T, Columns> gates;
    if (params.coarse.gate.data != nullptr) {
      load_rows<T, Columns>(params.coarse.gate, width).to_operand(gates);
    } else {
#pragma unroll
      for (int i = 0; i < Columns / 4; ++i) gates.set(i % 2, i / 2, 1, 1);
    }
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      const int holder = (8 * group % kRunColumns + tile::fragment_column()) / 2;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float term = arch::shuffle(pairs[8 * group / kRunColumns].elements[side], holder);
        output.at(0, group, side) += term * gates.at(0, group, side);
        output.at(1, group, side) += term * gates.at(1, group, side);
      }
    }
  }
};

}  // namespace foveal::gpu::block_sparse
