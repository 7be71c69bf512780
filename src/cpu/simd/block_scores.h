// The scores of `select_blocks`.
#pragma once

#include <cstdint>

#include "core/paged_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/key_strips.h"

namespace foveal::cpu::FOVEAL_ISA {

class BlockScoresKernel {
 public:
  void run(const SelectProblem& problem, const ScoreTask& task) {
    int end_key = 0;
    for (int index = 0; index < task.row_count; ++index) {
      const ScoreRow& row = task.rows[index];
      convert_row(problem.q, {0, row.token, row.head}, problem.head_dim, queries_[index]);
      end_key = larger(end_key, row.end_key);
    }
    for (int block = task.blocks.first; block < task.blocks.first + task.blocks.count; ++block) {
      const int first_key = block * kListBlockKeys;
      const int page = task.pages[block];
      const int count = smaller(kListBlockKeys, end_key - first_key);
      with_typed_input(problem.keys.data, problem.keys.dtype, [&](const auto* cache) {
        keys_.load(count, problem.head_dim, [&](int key) {
          return cache + offset_of(problem.keys.strides, {page, key, 0});
        });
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
  static constexpr int kBatchRows = KeyStrips::kBatchRows;
  static constexpr int kStrip = KeyStrips::kStrip;

  static Floats larger_or_nan(Floats a, Floats b) { return a != a ? a : larger(a, b); }

  void scale_keys(const Scales& scales, int page, int count) {
    for (int first = 0; first < count; first += kLanes) {
      const Floats factors = gather(scales.data + offset_of(scales.strides, {page, first, 0}),
                                    scales.strides.token, smaller(kLanes, count - first));
      keys_.scale(first, factors);
    }
  }

  template <int kRows>
  void score(const ScoreRow* rows, const float (*queries)[kMaxHeadSize], int block) const {
    const int first_key = block * kListBlockKeys;
    const int count = smaller(kListBlockKeys, rows[kRows - 1].end_key - first_key);
    Floats max[kRows];
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) max[r] = splat(-kInfinity);

    for (int first = 0; first < count; first += KeyStrips::kStripKeys) {
      Floats sums[kRows][kStrip] = {};
      keys_.multiply(queries, first, sums);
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

  KeyStrips keys_;
  float queries_[kMaxTaskRows][kMaxHeadSize];
};

}  // namespace foveal::cpu::FOVEAL_ISA
