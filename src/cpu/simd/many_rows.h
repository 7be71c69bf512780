// Attention for many rows: each row has a lane, and a few vectors of rows make a panel.
//
//   scores[key][row] = sum over d of K[key][d] * queries[d][row]
//   acc[d][row]     += sum over key of V[key][d] * weights[key][row]
//
// Both products broadcast single elements of K and V, so neither is transposed, and the softmax
// between them never crosses lanes. A tile of K and V is converted once for all of a task's panels.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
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
  // A micro-kernel keeps kStrip x kPanelVectors sums in registers: 24 of AVX-512's 32, and 12 of
  // AVX2's 16. SSE has no fused multiply-add, and needs room for the products.
  static constexpr int kStrip = kLanes == 16 ? 8 : 4;
  static constexpr int kPanelVectors = kLanes == 4 ? 2 : 3;
  static constexpr int kPanelRows = kPanelVectors * kLanes;
  static_assert(kMinTaskRows % kPanelRows == 0 && kHeadSizeStep % kStrip == 0);

  static constexpr int kExpBatch = 4;

  // An odd number of cache lines, so that a column of a tile spreads over all of the cache's sets.
  static constexpr int kTilePitch = kMaxHeadSize + 16;

  // One number for each row of a panel.
  using Column = Floats[kPanelVectors];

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
      for (int at = 0; at < rows_->problem().head_dim; at += kLanes) {
        Floats square[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(plain_rows_[i] + at);
        transpose(square);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) panel.queries[at + i][v] = square[i];
      }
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
      for (int at = 0; at < rows_->problem().value_dim; at += kLanes) {
        Floats square[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = panel.acc[at + i][v];
        transpose(square);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) store(plain_rows_[i] + at, square[i]);
      }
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
      if (keys.empty()) continue;
      bool has_bias = false;
      if (rows_->has_mask()) {
        MaskEffect effect;
        for (int row = 0; row < panel.row_count; ++row) {
          rows_->load_bias(panel.first_row + row, keys, bias_[row], effect);
        }
        if (effect.hides_all()) continue;
        has_bias = effect.changes_any();
      }

      if (!converted) {
        convert_tile(problem.k.dtype, k_, tile, k_tile_);
        finite_values = convert_tile(problem.v.dtype, v_, tile, v_tile_);
        converted = true;
      }
      if (!panel.has_sums) start_sums(panel);
      const int skipped = keys.first - tile.first;
      with_count<kPanelVectors>(panel.vectors, [&]<int kVectors>(Count<kVectors>) {
        compute_scores<kVectors>(panel, k_tile_ + skipped, keys.size());
        adjust_scores(panel, keys, has_bias);
        compute_weights<kVectors>(panel, keys.size());
        if (finite_values) {
          add_values<kVectors, false>(panel, v_tile_ + skipped, keys.size());
        } else {
          add_values<kVectors, true>(panel, v_tile_ + skipped, keys.size());
        }
      });
    }
  }

  // Returns whether every element is finite.
  static bool convert_tile(DType dtype, KeyRows source, KeyRange tile,
                           float (*target)[kTilePitch]) {
    Ints not_finite{};
    with_typed_input(source.data, dtype, [&]<class T>(const T* /*data*/) {
      for (int key = 0; key < tile.size(); ++key) {
        const T* row = source.row<T>(tile.first + key);
        const float scale = source.scale(tile.first + key);
        for (int at = 0; at < source.width; at += kLanes) {
          Floats x = load_from_row(row, at, source.width);
          if constexpr (sizeof(T) == 1) x *= scale;
          not_finite |= x * 0 != 0;
          store(target[key] + at, x);
        }
      }
    });
    return !any(not_finite);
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
    const float& scale = rows_->problem().scale;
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

  // Applies the softcap, the mask and the window.
  void adjust_scores(const Panel& panel, KeyRange keys, bool has_bias) {
    const float cap = rows_->problem().softcap;
    const bool crosses_window = !rows_->seen_by_all(panel.first_row, panel.row_count).covers(keys);
    for (int v = 0; v < panel.vectors; ++v) {
      if (cap > 0) {
        for (int key = 0; key < keys.size(); ++key) scores_[key][v] = capped(scores_[key][v], cap);
      }
      for (int key = 0; has_bias && key < keys.size(); key += kLanes) {
        Floats square[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(bias_[v * kLanes + i] + key);
        transpose(square);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i)
          scores_[key + i][v] = biased(scores_[key + i][v], square[i]);
      }
      if (crosses_window) {
        const int row = panel.first_row + v * kLanes;
        const auto first = read<Ints>(rows_->first_keys() + row);
        const auto end = read<Ints>(rows_->end_keys() + row);
        for (int key = 0; key < keys.size(); ++key) {
          scores_[key][v] =
              hidden_outside(scores_[key][v], Ints{} + (keys.first + key), first, end);
        }
      }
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
  alignas(64) float bias_[kPanelRows][kTileKeys];
  alignas(64) float k_tile_[kTileKeys + kStrip][kTilePitch];
  alignas(64) float v_tile_[kTileKeys][kTilePitch];
  alignas(64) float plain_rows_[kLanes][kTilePitch];  // on their way into or out of a panel
  Panel panels_[kMaxTaskRows / kPanelRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
