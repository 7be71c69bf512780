// Attention for too few rows to fill a vector, as in decoding. Lanes run along a head's row, and K
// and V are read straight from the caller's memory, whose bandwidth sets the speed.
#pragma once

#include <cstdint>

#include "cpu/simd/elements.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/task_rows.h"

namespace foveal::cpu::FOVEAL_ISA {

class FewRowsKernel {
 public:
  static constexpr int kMaxRows = kLanes == 16 ? 12 : 8;

  void run(TaskRows& rows) {
    rows_ = &rows;
    const AttentionProblem& problem = rows.problem();
    const int count = rows.live_count();
    for (int row = 0; row < count; ++row) rows.load_query(row, state_[row].query);
    keys_ = rows.seen_by_any(0, count);

    for_each_piece<kSpanKeys>(keys_, [&](KeyRange span) {
      for (int row = 0; row < count; ++row) {
        Row& state = state_[row];
        state.max = splat(-kInfinity);
        state.sums = Floats{};
        for (int at = 0; at < problem.value_dim; at += kLanes) store(state.acc + at, Floats{});
      }
      with_typed_input(problem.k.data, problem.k.dtype, [&]<class T>(const T* /*data*/) {
        for_each_piece<kTileKeys>(span, [&](KeyRange tile) { attend_tile<T>(tile); });
      });
      for (int row = 0; row < count; ++row) {
        const Row& state = state_[row];
        const Floats sum = across_lanes(state.sums, [](Floats a, Floats b) { return a + b; });
        rows.add_span(row, state.acc, state.max[0], sum[0]);
      }
    });
  }

 private:
  // A micro-kernel keeps kBatchRows x kStrip sums in registers.
  static constexpr int kBatchRows = kLanes == 16 ? 4 : 2;
  static constexpr int kStrip = 4;
  static_assert(kLanes % kStrip == 0);

  static constexpr int kPrefetchKeys = 16;

  template <class T>
  struct TileValues {
    const T* rows[kTileKeys];
    int count;
    int width;
  };

  struct Row {
    Floats max;     // the same in every lane
    Floats shrink;  // likewise
    Floats sums;
    Floats products[kLanes];  // for a vector of keys, before the sum over lanes
    float scores[kTileKeys];
    float bias[kTileKeys];
    float query[kMaxHeadSize];
    float acc[kMaxHeadSize];
  };

  // Calls `function(Count<n>, first)` for each batch of n rows.
  template <class Function>
  FOVEAL_INLINE void for_each_batch(Function function) {
    for (int row = 0; row < rows_->live_count(); row += kBatchRows) {
      with_count<kBatchRows>(rows_->live_count() - row,
                             [&](auto count) { function(count, state_ + row); });
    }
  }

  template <class T>
  void attend_tile(KeyRange tile) {
    const int count = rows_->live_count();
    if (rows_->has_bias()) {
      MaskEffect effect;
      for (int row = 0; row < count; ++row) rows_->load_bias(row, tile, state_[row].bias, effect);
      if (effect.hides_all()) return;
    }

    const KeyRows k = rows_->keys();
    const KeyRows v = rows_->values();
    TileValues<T> values;
    values.count = tile.size();
    values.width = v.width;
    for (int first = tile.first; first < tile.end; first += kLanes) {
      for (int lane = 0; lane < kLanes; lane += kStrip) {
        // Past the tile's end the last key stands in. The window hides those scores.
        const T* keys[kStrip];
        FOVEAL_UNROLL
        for (int i = 0; i < kStrip; ++i) {
          const int key = smaller(first + lane + i, tile.end - 1);
          keys[i] = k.row<T>(key);
          values.rows[key - tile.first] = v.row<T>(key);
          k.prefetch(smaller(key + kPrefetchKeys, keys_.end - 1));
          v.prefetch(key);
        }
        for_each_batch([&]<int kRows>(Count<kRows>, Row* batch) {
          multiply_keys<kRows>(batch, keys, k.width, lane);
        });
      }
      const Floats scales = k.scales.data != nullptr ? k.scales_from(first, tile.end) : splat(1);
      for (int row = 0; row < count; ++row) finish_scores(row, tile, first, scales);
    }

    Ints weightless{};
    for (int row = 0; row < count; ++row) weightless |= compute_weights(state_[row], tile.size());
    if (v.scales.data != nullptr) scale_weights(v, tile);
    if (rows_->drops()) drop_weights(tile);
    for_each_batch([&]<int kRows>(Count<kRows>, Row* batch) {
      if (any(weightless)) {
        add_values<kRows, true>(batch, values);
      } else {
        add_values<kRows, false>(batch, values);
      }
    });
  }

  template <int kRows, class T>
  FOVEAL_INLINE static void multiply_keys(Row* batch, const T* (&keys)[kStrip], int width,
                                          int lane) {
    Floats sums[kRows][kStrip] = {};
    for (int at = 0; at < width; at += kLanes) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        const Floats key = load_from_row(keys[i], at, width);
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][i] += key * load(batch[r].query + at);
      }
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) batch[r].products[lane + i] = sums[r][i];
    }
  }

  // For the vector of keys from `first`.
  void finish_scores(int row, KeyRange tile, int first, Floats key_scales) {
    const AttentionProblem& problem = rows_->problem();
    Row& state = state_[row];
    Floats square[kLanes];
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = state.products[i];
    Floats score = sum_each(square) * key_scales * problem.options.scale;

    const int at = first - tile.first;
    if (changes_scores(problem.options)) score = to_logit(score, problem.options);
    if (rows_->has_bias()) score = biased(score, load(state.bias + at));
    const KeyRange seen = rows_->seen_by_any(row, 1).within(tile);
    store(state.scores + at,
          hidden_outside(score, counting_from(first), Ints{} + seen.first, Ints{} + seen.end));
  }

  // Turns the scores into weights. Some lane of the result is set if a key gets none.
  static Ints compute_weights(Row& state, int count) {
    Floats max = state.max;
    for (int at = 0; at < count; at += kLanes) max = larger(load(state.scores + at), max);
    max = across_lanes(max, [](Floats a, Floats b) { return larger(a, b); });

    const Floats shift = shift_for(max);
    Floats sums{};
    Ints weightless{};
    for (int at = 0; at < count; at += kLanes) {
      const Floats weights = exp_of(load(state.scores + at) - shift);
      store(state.scores + at, weights);
      sums += weights;
      weightless |= (weights == 0) & (counting_from(at) < count);
    }
    state.shrink = exp_of(state.max - shift);
    state.sums = state.sums * state.shrink + sums;
    state.max = max;
    return weightless;
  }

  // After the rows' sums, the weights take on the scales of their values.
  void scale_weights(const KeyRows& values, KeyRange tile) {
    for (int first = tile.first; first < tile.end; first += kLanes) {
      const Floats scales = values.scales_from(first, tile.end);
      for (int row = 0; row < rows_->live_count(); ++row) {
        float* weights = state_[row].scores + (first - tile.first);
        store(weights, weighted<true>(load(weights), scales));
      }
    }
  }

  void drop_weights(KeyRange tile) {
    for (int row = 0; row < rows_->live_count(); ++row) {
      for (int first = tile.first; first < tile.end; first += kLanes) {
        float* weights = state_[row].scores + (first - tile.first);
        store(weights, rows_->drop_in_keys(load(weights), row, first, tile.end));
      }
    }
  }

  template <int kRows, bool kGuarded, class T>
  static void add_values(Row* batch, const TileValues<T>& values) {
    int at = 0;
    for (; at + kStrip * kLanes <= values.width; at += kStrip * kLanes) {
      add_columns<kRows, kStrip, kGuarded>(batch, values, at);
    }
    for (; at < values.width; at += kLanes) add_columns<kRows, 1, kGuarded>(batch, values, at);
  }

  template <int kRows, int kVectors, bool kGuarded, class T>
  FOVEAL_INLINE static void add_columns(Row* batch, const TileValues<T>& values, int at) {
    Floats sums[kRows][kVectors] = {};
    for (int key = 0; key < values.count; ++key) {
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const Floats value = kVectors == 1 ? load_from_row(values.rows[key], at, values.width)
                                           : load(values.rows[key] + at + i * kLanes);
        FOVEAL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][i] += weighted<kGuarded>(splat(batch[r].scores[key]), value);
        }
      }
    }
    FOVEAL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        float* acc = batch[r].acc + at + i * kLanes;
        store(acc, load(acc) * batch[r].shrink + sums[r][i]);
      }
    }
  }

  TaskRows* rows_;
  KeyRange keys_;
  Row state_[kMaxRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
