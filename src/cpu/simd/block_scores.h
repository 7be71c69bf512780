// The scores of `select_blocks`. Each key has a lane, and a product is summed in the order of its
// channels, so a row's scores do not depend on the rows that share its task.
#pragma once

#include <cstdint>

#include "core/paged_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"

namespace foveal::cpu::FOVEAL_ISA {

class BlockScoresKernel {
 public:
  void run(const SelectProblem& problem, const ScoreTask& task) {
    width_ = problem.head_dim;
    int end_key = 0;
    for (int index = 0; index < task.row_count; ++index) {
      const ScoreRow& row = task.rows[index];
      convert_row(problem.q, {0, row.token, row.head}, width_, queries_[index]);
      end_key = larger(end_key, row.end_key);
    }
    for (int block = task.blocks.first; block < task.blocks.first + task.blocks.count; ++block) {
      const int first_key = block * kListBlockKeys;
      const int page = task.pages[block];
      const int count = smaller(kListBlockKeys, end_key - first_key);
      with_typed_input(problem.keys.data, problem.keys.dtype, [&](const auto* cache) {
        load_keys(cache + page * problem.keys.strides.batch, problem.keys.strides.token, count);
      });
      if (problem.key_scale.data != nullptr) scale_keys(problem.key_scale, page, count);
      for (int first = 0; first < task.row_count; first += kBatchRows) {
        with_count<kBatchRows>(task.row_count - first, [&]<int kRows>(Count<kRows>) {
          score<kRows>(task.rows + first, queries_ + first, block);
        });
      }
    }
  }

 private:
  // A micro-kernel keeps kBatchRows x kStrip sums in registers.
  static constexpr int kBatchRows = kLanes == 16 ? 4 : 2;
  static constexpr int kStrip = 4;
  static constexpr int kStripKeys = kStrip * kLanes;
  static_assert(kListBlockKeys % kStripKeys == 0);

  static Floats larger_or_nan(Floats a, Floats b) { return a != a ? a : larger(a, b); }

  // In the last strip, the last key stands in for those past `count`.
  template <class T>
  void load_keys(const T* page, std::int64_t stride, int count) {
    for (int first = 0; first / kStripKeys * kStripKeys < count; first += kLanes) {
      for (int at = 0; at < width_; at += kLanes) {
        Floats square[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_from_row(page + smaller(first + i, count - 1) * stride, at, width_);
        }
        transpose(square);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          keys_[first / kStripKeys][at + i][first / kLanes % kStrip] = square[i];
        }
      }
    }
  }

  void scale_keys(const Scales& scales, int page, int count) {
    for (int first = 0; first < count; first += kLanes) {
      const Floats factors = gather(scales.data + offset_of(scales.strides, {page, first, 0}),
                                    scales.strides.token, smaller(kLanes, count - first));
      for (int d = 0; d < width_; ++d)
        keys_[first / kStripKeys][d][first / kLanes % kStrip] *= factors;
    }
  }

  template <int kRows>
  void score(const ScoreRow* rows, const float (*queries)[kMaxHeadSize], int block) const {
    const int first_key = block * kListBlockKeys;
    const int count = smaller(kListBlockKeys, rows[kRows - 1].end_key - first_key);
    Floats max[kRows];
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) max[r] = splat(-kInfinity);

    for (int first = 0; first < count; first += kStripKeys) {
      const auto& strip = keys_[first / kStripKeys];
      Floats sums[kRows][kStrip] = {};
      for (int d = 0; d < width_; ++d) {
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          FOVEAL_UNROLL
          for (int i = 0; i < kStrip; ++i) sums[r][i] += splat(queries[r][d]) * strip[d][i];
        }
      }
      FOVEAL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FOVEAL_UNROLL
        for (int i = 0; i < kStrip; ++i) {
          const Ints visible = counting_from(first_key + first + i * kLanes) < rows[r].end_key;
          max[r] = visible ? larger_or_nan(sums[r][i], max[r]) : max[r];
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      if (first_key >= rows[r].end_key) continue;
      rows[r].scores[block] = across_lanes(max[r], larger_or_nan)[0];
    }
  }

  Floats keys_[kListBlockKeys / kStripKeys][kMaxHeadSize][kStrip];
  float queries_[kMaxTaskRows][kMaxHeadSize];
  int width_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
