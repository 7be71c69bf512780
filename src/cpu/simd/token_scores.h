// The scores of `select_tokens`.
#pragma once

#include <cstdint>

#include "core/token_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/key_strips.h"

namespace foveal::cpu::FOVEAL_ISA {

class TokenScoresKernel {
 public:
  void run(const TokenProblem& problem, const TokenTask& task) {
    for (int head = 0; head < problem.heads; ++head) {
      const RowIndex row{0, task.token, head};
      convert_row(problem.q, row, kIndexChannels, queries_[head]);
      weights_[head] = problem.weights.data[offset_of(problem.weights.strides, row)];
    }
    for (int done = 0; done < task.count; done += KeyStrips::kKeys) {
      const int count = smaller(KeyStrips::kKeys, task.count - done);
      load_keys(problem.cache, task.places + done, count);
      for (int first = 0; first < count; first += KeyStrips::kStripKeys) {
        score_strip(problem.heads, first, count, task.scores + done);
      }
    }
  }

 private:
  static constexpr int kStrip = KeyStrips::kStrip;

  void load_keys(const Cache& cache, const RowIndex* places, int count) {
    with_typed_input(cache.rows.data, cache.rows.dtype, [&](const auto* data) {
      keys_.load(count, kIndexChannels,
                 [&](int key) { return data + offset_of(cache.rows.strides, places[key]); });
    });
    const Scales& scale = cache.scale;
    for (int key = 0; key < count; ++key) {
      scales_[key] = scale.data != nullptr ? scale.data[offset_of(scale.strides, places[key])] : 1;
    }
  }

  void score_strip(int heads, int first, int count, float* scores) const {
    Floats totals[kStrip] = {};
    for (int head = 0; head < heads; head += KeyStrips::kBatchRows) {
      with_count<KeyStrips::kBatchRows>(heads - head, [&]<int kRows>(Count<kRows>) {
        Floats sums[kRows][kStrip] = {};
        keys_.multiply(queries_ + head, first, sums);
        FOVEAL_UNROLL
        for (int i = 0; i < kRows * kStrip; ++i) {
          totals[i % kStrip] +=
              splat(weights_[head + i / kStrip]) * larger(Floats{}, sums[i / kStrip][i % kStrip]);
        }
      });
    }
    for (int i = 0; i < kStrip && first + i * kLanes < count; ++i) {
      const int key = first + i * kLanes;
      store_some(scores + key, 1, count - key, totals[i] * load(scales_ + key));
    }
  }

  KeyStrips keys_;
  float queries_[kMostIndexHeads][kMaxHeadSize];
  float weights_[kMostIndexHeads];
  float scales_[KeyStrips::kKeys];
};

}  // namespace foveal::cpu::FOVEAL_ISA
