// The backward pass of some rows against some keys; core/backward_problem.h has the formulas. Three
// products go panel by panel, and two over all the rows that see a tile:
//
//   scores[key][row] = sum over d of K[key][d] * q[d][row]      and likewise from V and d_out
//   d_q[d][row]     += sum over key of K[key][d] * dS[key][row]
//   d_k[key][d]     += sum over row of dS[key][row] * q[row][d]    and likewise from P and d_out
#pragma once

#include <cstdint>
#include <cstring>

#include "core/backward_problem.h"
#include "core/large_lse.h"
#include "core/score_options.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/row_measure.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/task_rows.h"

namespace foveal::cpu::FOVEAL_ISA {

// sum + a * b. If guarded, the product with a zero is zero even for NaN and infinity.
template <bool kGuarded>
FOVEAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  if constexpr (kGuarded) return sum + (b == 0 ? b : a) * (a == 0 ? a : b);
  return sum + a * b;
}

// sums[i][v] = sum over the steps of element(i, step) * vector(step, v).
template <bool kGuarded, int kVectors, class Element, class Vector>
FOVEAL_INLINE void multiply_strip(int steps, Element element, Vector vector,
                                  Floats (&sums)[kStrip][kVectors]) {
  FOVEAL_UNROLL_BY_4
  for (int step = 0; step < steps; ++step) {
    FOVEAL_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const Floats factor = splat(element(i, step));
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = multiply_add<kGuarded>(factor, vector(step, v), sums[i][v]);
      }
    }
  }
}

FOVEAL_INLINE float scalar_of(const RowScalars& scalars, RowIndex row) {
  return scalars.data != nullptr ? scalars.data[offset_of(scalars.strides, row)] : 0;
}

// d_out . out, for converted rows. A row without keys has zeros in out, and perhaps NaN in d_out.
inline float output_product(const float* d_out, const float* out, int width) {
  Floats sums{};
  for (int at = 0; at < width; at += kLanes) {
    sums = multiply_add<true>(load(d_out + at), load(out + at), sums);
  }
  return across_lanes(sums, [](Floats a, Floats b) { return a + b; })[0];
}

// Rows whose LSE is large have left their shares, and the others' are NaN.
inline float sink_gradient(const BackwardProblem& problem, int head) {
  const AttentionProblem& attention = problem.attention;
  const bool packed =
      attention.cu_seqlens_q.narrow != nullptr || attention.cu_seqlens_q.wide != nullptr;
  const float sink = element_of(attention.options.sinks, head);
  if (sink == -kInfinity) return 0;
  float d_out[kMaxHeadSize];
  float out[kMaxHeadSize];
  double sum = 0;
  for (int batch = 0; batch < (packed ? 1 : attention.batch); ++batch) {
    for (int token = 0; token < attention.q_tokens; ++token) {
      const RowIndex row{batch, token, head};
      if (const float share = scalar_of(problem.sink_shares, row); !__builtin_isnan(share)) {
        sum += share;
        continue;
      }
      convert_row(problem.d_out, row, attention.value_dim, d_out);
      convert_row(attention.outputs.out, row, attention.value_dim, out);
      const float delta =
          output_product(d_out, out, attention.value_dim) - scalar_of(problem.d_lse, row);
      if (delta != 0)
        sum -= __builtin_exp(double{sink} - scalar_of(attention.outputs.lse, row)) * delta;
    }
  }
  return static_cast<float>(sum);
}

inline void store_mask_row(const MaskGradient& d_mask, RowIndex row, int keys,
                           const float* source) {
  with_typed(d_mask.data, d_mask.dtype, [&](auto* data) {
    data += offset_of(d_mask.strides, row);
    for (int key = 0; key < keys; key += kLanes) {
      store_some(data + key * d_mask.key_stride, d_mask.key_stride, keys - key,
                 load_some(source + key, 1, keys - key));
    }
  });
}

class BackwardKernel {
 public:
  void run(const BackwardProblem& problem, const BackwardTask& task) {
    problem_ = &problem;
    task_ = &task;
    rows_.start(problem.attention, task.attention);
    k_ = rows_.keys();
    v_ = rows_.values();
    live_count_ = task.attention.keys.count > 0 ? rows_.live_count() : 0;
    if (live_count_ > 0) {
      load_rows();
      const KeyRange keys = rows_.seen_by_any(0, live_count_);
      if (has_large_lse(0, live_count_)) refine_terms(keys);
      for_each_piece<kTileKeys>(keys, [&](KeyRange tile) {
        upcoming_ = KeyRange{tile.end, tile.end + kTileKeys}.within(keys);
        attend_tile(tile);
      });
    }
    if (!is_for_mask()) store_d_q();
  }

 private:
  // A key's numbers for all rows of the task, and one more cache line to make their count odd.
  static constexpr int kScorePitch = (kMaxTaskRows + 16) / kLanes;
  using Scores = Floats (*)[kScorePitch];
  using PlainRows = const float (*)[kTilePitch];

  struct Panel {
    Column q[kMaxHeadSize];
    Column d_out[kMaxHeadSize];
    Column d_q[kMaxHeadSize];
  };

  [[nodiscard]] bool is_for_mask() const { return task_->mask_sums.data != nullptr; }

  void load_rows() {
    const AttentionProblem& attention = problem_->attention;
    finite_rows_ = true;
    for (int first = 0; first < live_count_; first += kLanes) {
      // Spare lanes repeat the last row. Nothing reads their results.
      for (int row = first; row < first + kLanes; ++row)
        load_row(smaller(row, live_count_ - 1), row);
      Panel& panel = panels_[first / kPanelRows];
      const int v = first % kPanelRows / kLanes;
      to_columns(q_ + first, attention.head_dim, panel.q, v);
      to_columns(d_out_ + first, attention.value_dim, panel.d_out, v);
      for (int d = 0; d < attention.head_dim; ++d) panel.d_q[d][v] = Floats{};
    }
  }

  void load_row(int row, int place) {
    const AttentionProblem& attention = problem_->attention;
    const RowIndex index = rows_.query_index(row);
    float* out = spare_rows_[0];
    convert_row(attention.q, index, attention.head_dim, q_[place]);
    convert_row(problem_->d_out, index, attention.value_dim, d_out_[place]);
    convert_row(task_->attention.outputs.out, rows_.output_index(row), attention.value_dim, out);

    Ints has_gradient{};
    Ints not_finite{};
    for (int at = 0; at < attention.value_dim; at += kLanes) {
      const Floats d_out = load(d_out_[place] + at);
      has_gradient |= d_out != 0;
      not_finite |= d_out * 0 != 0;
    }
    for (int at = 0; at < attention.head_dim; at += kLanes) {
      not_finite |= load(q_[place] + at) * 0 != 0;
    }
    if (any(not_finite)) finite_rows_ = false;

    const float d_lse = scalar_of(problem_->d_lse, index);
    delta_[place] = output_product(d_out_[place], out, attention.value_dim) - d_lse;
    // A row that the loss ignores may be padding that holds NaN, so it is hidden like a masked one.
    const bool counts = any(has_gradient) || d_lse != 0;
    lse_[place] = counts ? scalar_of(attention.outputs.lse, index) : -kInfinity;
    references_[place] = 0;
  }

  [[nodiscard]] bool has_large_lse(int first_row, int count) const {
    const float largest = largest_plain_lse(problem_->attention.q.dtype);
    for (int row = first_row; row < first_row + count; ++row) {
      if (__builtin_fabsf(lse_[row]) > largest && !__builtin_isinf(lse_[row])) return true;
    }
    return false;
  }

  // Gives the rows whose LSE is large new terms.
  [[gnu::noinline]] void refine_terms(KeyRange keys) {
    const FloatVector& sinks = problem_->attention.options.sinks;
    for (int first = 0; first < live_count_; first += kLanes) {
      Floats logits = splat(-kInfinity);
      for (int lane = 0; sinks.data != nullptr && lane < kLanes; ++lane) {
        logits[lane] =
            element_of(sinks, rows_.query_index(smaller(first + lane, live_count_ - 1)).head);
      }
      measures_[first / kLanes].start(logits);
    }
    upcoming_ = {};
    for_each_piece<kTileKeys>(keys, [&](KeyRange tile) { measure_tile(tile); });
    for (int row = 0; row < live_count_; ++row) {
      if (has_large_lse(row, 1)) refine_row(row);
    }
  }

  void measure_tile(KeyRange tile) {
    convert_keys(tile);
    float norms[kTileKeys];
    for (int key = 0; key < tile.size(); ++key) norms[key] = norm_of(k_tile_[key], k_.width);
    for (int first = 0; first < live_count_; first += kPanelRows) {
      const int count = smaller(kPanelRows, live_count_ - first);
      if (!has_large_lse(first, count) || !prepare_panel(first, count, tile)) continue;
      with_count<kPanelVectors>((count + kLanes - 1) / kLanes, [&]<int kVectors>(Count<kVectors>) {
        multiply_panel<kVectors>(first, tile);
        for (int v = 0, place = first / kLanes; v < kVectors; ++v, ++place) {
          if (changes_scores(problem_->attention.options)) find_logits(place, tile.size());
          mask_.apply(v, weights_, place);
          measures_[place].add(weights_, d_scores_, place, norms, tile.size());
        }
      });
    }
  }

  void refine_row(int row) {
    const AttentionProblem& attention = problem_->attention;
    const RowIndex index = rows_.query_index(row);
    const RowMeasure& measure = measures_[row / kLanes];
    const float query_norm = __builtin_fabsf(attention.options.scale) * norm_of(q_[row], k_.width);
    const MeasuredRow measured = measure.row(row % kLanes, query_norm, k_.width);
    if (measured.own.maximum == -kInfinity) return;

    const SoftmaxOutputs& given = attention.outputs;
    const RowDivisor divisor =
        given.row_sum.data == nullptr
            ? divisor_from_lse(measured, lse_[row])
            : divisor_from_statistics(measured, {scalar_of(given.row_max, index),
                                                 __builtin_logf(scalar_of(given.row_sum, index))});
    references_[row] = measured.own.maximum;
    lse_[row] = divisor.log_sum;
    // The rounding of `out` would keep dS from summing to 0, which huge keys magnify.
    if (divisor.is_whole) {
      delta_[row] = measure.output_product(row % kLanes) - scalar_of(problem_->d_lse, index);
    }
    if (const RowScalars& shares = problem_->sink_shares; shares.data != nullptr) {
      const float logit = element_of(attention.options.sinks, index.head) - references_[row];
      shares.data[offset_of(shares.strides, index)] =
          -__builtin_expf(logit - lse_[row]) * delta_[row];
    }
  }

  void store_d_q() {
    const int width = problem_->attention.head_dim;
    for (int row = 0; row < task_->attention.row_count; ++row) {
      const int lane = row % kLanes;
      if (row >= live_count_) {
        std::memset(spare_rows_[lane], 0, sizeof(spare_rows_[lane]));
      } else if (lane == 0) {
        from_columns(panels_[row / kPanelRows].d_q, row % kPanelRows / kLanes, width, spare_rows_);
      }
      store_row(task_->d_q, rows_.output_index(row), width, spare_rows_[lane]);
    }
  }

  void convert_keys(KeyRange tile) {
    finite_keys_ = convert_tile(problem_->attention.k.dtype, k_, tile, k_tile_);
    convert_tile(problem_->attention.v.dtype, v_, tile, v_tile_);
  }

  // Returns whether any of the panel's rows sees the tile.
  bool prepare_panel(int first_row, int count, KeyRange tile) {
    return !rows_.seen_by_any(first_row, count).within(tile).empty() &&
           mask_.prepare(rows_, first_row, count, tile);
  }

  // Each run of panels that see the tile adds to its keys' gradients in one go.
  void attend_tile(KeyRange tile) {
    bool converted = false;
    int run_start = 0;
    for (int first = 0; first < live_count_; first += kPanelRows) {
      const int count = smaller(kPanelRows, live_count_ - first);
      if (!prepare_panel(first, count, tile)) {
        add_to_keys(tile, run_start, first);
        run_start = first + count;
        continue;
      }
      if (!converted) convert_keys(tile);
      converted = true;
      attend_panel(first, count, tile);
    }
    add_to_keys(tile, run_start, live_count_);
  }

  template <int kVectors>
  void multiply_panel(int first_row, KeyRange tile) {
    const Panel& panel = panels_[first_row / kPanelRows];
    const int place = first_row / kLanes;
    const float scale = problem_->attention.options.scale;
    compute_scores<kVectors>(k_tile_, panel.q, k_.width, scale, tile.size(), weights_, place);
    compute_scores<kVectors>(v_tile_, panel.d_out, v_.width, 1, tile.size(), d_scores_, place);
    drop_in_panel(d_scores_, place, kVectors, tile);
  }

  void drop_in_panel(Scores scores, int place, int vectors, KeyRange tile) {
    if (!rows_.drops()) return;
    for (int v = place; v < place + vectors; ++v) drop(rows_, v * kLanes, tile, scores, v);
  }

  void attend_panel(int first_row, int count, KeyRange tile) {
    Panel& panel = panels_[first_row / kPanelRows];
    const int place = first_row / kLanes;
    const int keys = tile.size();
    with_count<kPanelVectors>((count + kLanes - 1) / kLanes, [&]<int kVectors>(Count<kVectors>) {
      multiply_panel<kVectors>(first_row, tile);
      for (int v = 0; v < kVectors; ++v) differentiate_softmax(v, place + v, keys);
      if (is_for_mask()) return add_to_mask(first_row, count, tile);
      drop_in_panel(weights_, place, kVectors, tile);
      if (finite_keys_) return add_to_queries<kVectors, false>(panel, 0, place, keys);
      for (int v = 0; v < kVectors; ++v) add_to_queries<1, true>(panel, v, place + v, keys);
    });
  }

  [[gnu::noinline]] void add_to_mask(int first_row, int count, KeyRange tile) {
    const MaskSums sums = task_->mask_sums;
    for (int row = first_row; row < first_row + count; ++row) {
      float* target = sums.data + row * sums.query_stride + tile.first * sums.key_stride;
      for (int key = 0; key < tile.size(); ++key, target += sums.key_stride) {
        *target += d_scores_[key][row / kLanes][row % kLanes];
      }
    }
  }

  // The last strip may run past `keys`, into scores that nothing reads.
  template <int kVectors>
  [[gnu::noinline]] void compute_scores(PlainRows tile, const Column* columns, int width,
                                        float factor, int keys, Scores scores, int place) {
    for (int key = 0; key < keys; key += kStrip) {
      if (!upcoming_.empty()) {
        k_.prefetch(upcoming_.first);
        v_.prefetch(upcoming_.first++);
      }
      Floats sums[kStrip][kVectors] = {};
      multiply_strip<false>(
          width, [=](int i, int d) { return tile[key + i][d]; },
          [=](int d, int v) { return columns[d][v]; }, sums);
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) scores[key + i][place + v] = sums[i][v] * factor;
      }
    }
  }

  // Not inlined, so that a row is measured and weighed with the same bits.
  [[gnu::noinline]] void find_logits(int place, int keys) {
    const ScoreOptions options = problem_->attention.options;
    for (int key = 0; key < keys; ++key)
      weights_[key][place] = to_logit(weights_[key][place], options);
  }

  // Turns one vector of rows' scores into P, and their d_out v^T into dS without the scale. What is
  // hidden is selected away and not multiplied by 0, since it may be NaN.
  [[gnu::noinline]] void differentiate_softmax(int v, int place, int keys) {
    const int first_row = place * kLanes;
    const Floats lse = load(lse_ + first_row);
    const Floats reference = load(references_ + first_row);
    Floats delta = load(delta_ + first_row);
    if (const ScoreOptions options = problem_->attention.options; changes_scores(options)) {
      find_logits(place, keys);
      if (!is_for_mask()) {  // which is added after the cap
        for (int key = 0; key < keys; ++key) {
          d_scores_[key][place] =
              (d_scores_[key][place] - delta) * logit_derivative(weights_[key][place], options);
        }
        delta = Floats{};
      }
    }
    mask_.apply(v, weights_, place);

    const Ints row_counts = lse != -kInfinity;
    for (int key = 0; key < keys; key += kExpBatch) {
      Floats logs[kExpBatch];
      Exponential parts[kExpBatch];
      FOVEAL_UNROLL
      for (int i = 0; i < kExpBatch; ++i) {
        const Floats score = weights_[key + i][place];
        const Ints visible = row_counts & (score != -kInfinity);
        logs[i] = visible ? smaller(Floats{}, (score - reference) - lse) : splat(-kInfinity);
      }
      exponentials(logs, parts);
      FOVEAL_UNROLL
      for (int i = 0; i < kExpBatch; ++i) {
        const Floats weight = weights_[key + i][place] = parts[i].value();
        d_scores_[key + i][place] = weighted<true>(weight, d_scores_[key + i][place] - delta);
      }
    }
  }

  template <int kVectors, bool kGuarded>
  [[gnu::noinline]] void add_to_queries(Panel& panel, int first_v, int place, int keys) {
    const float& scale = problem_->attention.options.scale;
    for (int d = 0; d < k_.width; d += kStrip) {
      Floats sums[kStrip][kVectors] = {};
      multiply_strip<kGuarded>(
          keys, [&](int i, int key) { return k_tile_[key][d + i]; },
          [&](int key, int v) { return d_scores_[key][place + v]; }, sums);
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) panel.d_q[d + i][first_v + v] += sums[i][v] * scale;
      }
    }
  }

  void add_to_keys(KeyRange tile, int first_row, int end_row) {
    if (first_row == end_row || is_for_mask()) return;
    const KeySums& sums = task_->sums;
    for (int key = 0; key < tile.size(); ++key) {
      targets_[key] = sums.data + (k_.token_of(tile.first + key) - sums.first_token) * sums.pitch;
    }
    const auto add = [&](Scores scores, PlainRows rows, int width, float factor, int target_at) {
      for (int at = 0; at < width;) {
        const KeyProduct product{.scores = reinterpret_cast<const float*>(scores) + first_row,
                                 .rows = rows[first_row] + at,
                                 .row_count = end_row - first_row,
                                 .keys = tile.size(),
                                 .target_at = target_at + at,
                                 .factor = factor};
        // One vector alone is slow, so the last four go as two pairs.
        const int left = (width - at + kLanes - 1) / kLanes;
        const int vectors = !finite_rows_ ? 1 : smaller(left == 4 ? 2 : left, kPanelVectors);
        if (finite_rows_) {
          with_count<kPanelVectors>(vectors, [&]<int kVectors>(Count<kVectors>) {
            add_key_product<kVectors, false>(product);
          });
        } else {
          add_key_product<1, true>(product);
        }
        at += vectors * kLanes;
      }
    };
    add(d_scores_, q_, k_.width, problem_->attention.options.scale, 0);
    add(weights_, d_out_, v_.width, 1, sums.values_at);
  }

  // A few vectors of channels of d_k or d_v.
  struct KeyProduct {
    const float* scores;
    const float* rows;
    int row_count;
    int keys;
    int target_at;
    float factor;
  };

  template <int kVectors, bool kGuarded>
  [[gnu::noinline]] void add_key_product(const KeyProduct& product) {
    constexpr std::int64_t kKeyStride = std::int64_t{kScorePitch} * kLanes;
    const float* rows = product.rows;
    for (int key = 0; key < product.keys; key += kStrip) {
      const float* scores = product.scores + key * kKeyStride;
      Floats sums[kStrip][kVectors] = {};
      multiply_strip<kGuarded>(
          product.row_count, [=](int i, int row) { return scores[i * kKeyStride + row]; },
          [=](std::int64_t row, std::int64_t v) {
            return load(rows + row * kTilePitch + v * kLanes);
          },
          sums);
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        float* target =
            key + i < product.keys ? targets_[key + i] + product.target_at : spare_rows_[0];
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v, target += kLanes) {
          store(target, load(target) + sums[i][v] * product.factor);
        }
      }
    }
  }

  const BackwardProblem* problem_;
  const BackwardTask* task_;
  KeyRows k_;
  KeyRows v_;
  KeyRange upcoming_;  // of the next tile, and not yet prefetched
  int live_count_;
  bool finite_rows_;  // of q and d_out
  bool finite_keys_;
  float* targets_[kTileKeys];
  TaskRows rows_;
  PanelMask mask_;
  RowMeasure measures_[kMaxTaskRows / kLanes];
  alignas(64) float references_[kMaxTaskRows];  // what a large LSE was lowered by
  alignas(64) float lse_[kMaxTaskRows];
  alignas(64) float delta_[kMaxTaskRows];
  alignas(64) Floats weights_[kTileKeys][kScorePitch];
  alignas(64) Floats d_scores_[kTileKeys][kScorePitch];
  alignas(64) float k_tile_[kTileKeys][kTilePitch];
  alignas(64) float v_tile_[kTileKeys][kTilePitch];
  alignas(64) float q_[kMaxTaskRows][kTilePitch];
  alignas(64) float d_out_[kMaxTaskRows][kTilePitch];
  alignas(64) float spare_rows_[kLanes][kTilePitch];
  Panel panels_[kMaxTaskRows / kPanelRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
