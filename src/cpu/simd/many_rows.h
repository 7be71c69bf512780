// Attention for many rows, which it takes in panels.
//
//   scores[key][row] = sum over d of K[key][d] * queries[d][row]
//   acc[d][row]     += sum over key of V[key][d] * weights[key][row]
//
// Both products broadcast single elements of K and V, so neither is transposed, and the softmax
// between them never crosses lanes. A tile of K and V is converted once for all of a task's panels.
#pragma once

#include <cstdint>

#include "core/score_options.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/task_rows.h"

namespace foveal::cpu::FOVEAL_ISA {

class ManyRowsKernel {
 public:
  void run(TaskRows& rows) {
    rows_ = &rows;
    k_ = rows.keys();
    v_ = rows.values();
    panel_count_ = (rows.live_count() + kPanelRows - 1) / kPanelRows;
    for (int index = 0; index < panel_count_; ++index) start_panel(index);

    const KeyRange keys = rows.seen_by_any(0, rows.live_count());
    for_each_piece<kSpanKeys>(keys, [&](KeyRange span) {
      for_each_piece<kTileKeys>(span, [&](KeyRange tile) {
        upcoming_ = KeyRange{tile.end, tile.end + kTileKeys}.within(keys);
        attend_tile(tile);
      });
      for (int index = 0; index < panel_count_; ++index) end_span(panels_[index]);
    });
  }

 private:
  struct Panel {
    int first_row;
    int row_count;
    int vectors;
    bool has_sums;  // whether acc holds anything in this span
    Column max;
    Column sum;
    Column queries[kMaxHeadSize];
    Column acc[kMaxHeadSize];
  };

  void start_panel(int index) {
    Panel& panel = panels_[index];
    panel.first_row = index * kPanelRows;
    panel.row_count = smaller(kPanelRows, rows_->live_count() - panel.first_row);
    panel.vectors = (panel.row_count + kLanes - 1) / kLanes;
    panel.has_sums = false;
    for (int v = 0; v < panel.vectors; ++v) {
      // Spare lanes repeat the last row. Nothing reads their results.
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = smaller(v * kLanes + lane, panel.row_count - 1);
        rows_->load_query(panel.first_row + row, plain_rows_[lane]);
      }
      to_columns(plain_rows_, rows_->problem().head_dim, panel.queries, v);
    }
  }

  void start_sums(Panel& panel) const {
    panel.has_sums = true;
    for (int v = 0; v < kPanelVectors; ++v) {
      panel.max[v] = splat(-kInfinity);
      panel.sum[v] = Floats{};
    }
    std::memset(panel.acc, 0,
                static_cast<std::size_t>(rows_->problem().value_dim) * sizeof(Column));
  }

  void end_span(Panel& panel) {
    if (!panel.has_sums) return;
    panel.has_sums = false;
    for (int v = 0; v < panel.vectors; ++v) {
      from_columns(panel.acc, v, rows_->problem().value_dim, plain_rows_);
      for (int lane = 0; lane < smaller(kLanes, panel.row_count - v * kLanes); ++lane) {
        rows_->add_span(panel.first_row + v * kLanes + lane, plain_rows_[lane], panel.max[v][lane],
                        panel.sum[v][lane]);
      }
    }
  }

  void attend_tile(KeyRange tile) {
    const AttentionProblem& problem = rows_->problem();
    bool converted = false;
    bool finite_values = true;
    for (int index = 0; index < panel_count_; ++index) {
      Panel& panel = panels_[index];
      const KeyRange keys = rows_->seen_by_any(panel.first_row, panel.row_count).within(tile);
      if (keys.empty() || !mask_.prepare(*rows_, panel.first_row, panel.row_count, keys)) continue;

      if (!converted) {
        convert_tile(problem.k.dtype, k_, tile, k_tile_);
        finite_values = convert_tile(problem.v.dtype, v_, tile, v_tile_);
        converted = true;
      }
      if (!panel.has_sums) start_sums(panel);
      const int skipped = keys.first - tile.first;
      with_count<kPanelVectors>(panel.vectors, [&]<int kVectors>(Count<kVectors>) {
        compute_scores<kVectors>(panel, k_tile_ + skipped, keys.size());
        adjust_scores(panel, keys.size());
        compute_weights<kVectors>(panel, keys.size());
        for (int v = 0; v < kVectors && rows_->drops(); ++v) {
          drop(*rows_, panel.first_row + v * kLanes, keys, scores_, v);
        }
        if (finite_values) {
          add_values<kVectors, false>(panel, v_tile_ + skipped, keys.size());
        } else {
          add_values<kVectors, true>(panel, v_tile_ + skipped, keys.size());
        }
      });
    }
  }

  // Each strip of a product asks for one key of the next tile, which hides the wait for memory.
  FOVEAL_INLINE void prefetch_next_key() {
    if (upcoming_.empty()) return;
    k_.prefetch(upcoming_.first);
    v_.prefetch(upcoming_.first++);
  }

  // The last strip may run past `count`, into scores that nothing reads.
  template <int kVectors>
  [[gnu::noinline]] void compute_scores(const Panel& panel, const float (*k)[kTilePitch],
                                        int count) {
    const int head_dim = rows_->problem().head_dim;
    const float& scale = rows_->problem().options.scale;
    for (int key = 0; key < count; key += kStrip) {
      prefetch_next_key();
      Floats sums[kStrip][kVectors] = {};
      FOVEAL_UNROLL_BY_4
      for (int d = 0; d < head_dim; ++d) {
        FOVEAL_UNROLL
        for (int i = 0; i < kStrip; ++i) {
          const Floats element = splat(k[key + i][d]);
          FOVEAL_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[i][v] += element * panel.queries[d][v];
        }
      }
      const Floats factor = splat(scale);
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) scores_[key + i][v] = sums[i][v] * factor;
      }
    }
  }

  // Turns scores into logits, and applies the mask and the window.
  void adjust_scores(const Panel& panel, int count) {
    const ScoreOptions options = rows_->problem().options;
    for (int v = 0; v < panel.vectors; ++v) {
      if (changes_scores(options)) {
        for (int key = 0; key < count; ++key) scores_[key][v] = to_logit(scores_[key][v], options);
      }
      mask_.apply(v, scores_, v);
    }
  }

  // Turns the scores into weights against the new maxima, and notes how earlier sums must shrink.
  template <int kVectors>
  [[gnu::noinline]] void compute_weights(Panel& panel, int count) {
    Floats max[kVectors];
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) max[v] = panel.max[v];
    for (int key = 0; key < count; ++key) {
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) max[v] = larger(scores_[key][v], max[v]);
    }
    for (int v = 0; v < kVectors; ++v) {
      const Floats shift = shift_for(max[v]);
      Floats sum{};
      for (int key = count; key % kExpBatch != 0; ++key) scores_[key][v] = splat(-kInfinity);
      for (int key = 0; key < count; key += kExpBatch) {
        Floats shifted[kExpBatch];
        Exponential weights[kExpBatch];
        FOVEAL_UNROLL
        for (int i = 0; i < kExpBatch; ++i) shifted[i] = scores_[key + i][v] - shift;
        exponentials(shifted, weights);
        FOVEAL_UNROLL
        for (int i = 0; i < kExpBatch; ++i) {
          scores_[key + i][v] = weights[i].value();
          sum += scores_[key + i][v];
        }
      }
      shrink_[v] = exp_of(panel.max[v] - shift);
      panel.sum[v] = panel.sum[v] * shrink_[v] + sum;
      panel.max[v] = max[v];
    }
  }

  template <int kVectors, bool kGuarded>
  [[gnu::noinline]] void add_values(Panel& panel, const float (*values)[kTilePitch], int count) {
    const int value_dim = rows_->problem().value_dim;
    for (int d = 0; d < value_dim; d += kStrip) {
      prefetch_next_key();
      Floats sums[kStrip][kVectors] = {};
      FOVEAL_UNROLL_BY_4
      for (int key = 0; key < count; ++key) {
        FOVEAL_UNROLL
        for (int i = 0; i < kStrip; ++i) {
          const Floats element = splat(values[key][d + i]);
          FOVEAL_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[i][v] += weighted<kGuarded>(scores_[key][v], element);
        }
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        FOVEAL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          panel.acc[d + i][v] = panel.acc[d + i][v] * shrink_[v] + sums[i][v];
        }
      }
    }
  }

  TaskRows* rows_;
  KeyRows k_;
  KeyRows v_;
  int panel_count_;
  KeyRange upcoming_;  // of the next tile, and not yet prefetched
  Column shrink_;
  Column scores_[kTileKeys];
  PanelMask mask_;
  alignas(64) float k_tile_[kTileKeys + kStrip][kTilePitch];
  alignas(64) float v_tile_[kTileKeys][kTilePitch];
  alignas(64) float plain_rows_[kLanes][kTilePitch];  // on their way into or out of a panel
  Panel panels_[kMaxTaskRows / kPanelRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
