// What the forward and backward kernels for many rows share. Each row has a lane, and a few vectors
// of rows make a panel. Its scores against a tile of keys are laid out as [key][row].
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/task_rows.h"

namespace foveal::cpu::FOVEAL_ISA {

// A micro-kernel keeps kStrip x kPanelVectors sums in registers: 24 of AVX-512's 32, and 12 of
// AVX2's 16. SSE has no fused multiply-add, and needs room for the products.
inline constexpr int kStrip = kLanes == 16 ? 8 : 4;
inline constexpr int kPanelVectors = kLanes == 4 ? 2 : 3;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kMinTaskRows % kPanelRows == 0 && kHeadSizeStep % kStrip == 0);

inline constexpr int kExpBatch = 4;

// An odd number of cache lines, so that a column of a tile spreads over all of the cache's sets.
inline constexpr int kTilePitch = kMaxHeadSize + 16;

// One number for each row of a panel.
using Column = Floats[kPanelVectors];

// These two move a vector's worth of rows into and out of vector `v` of some columns.
inline void to_columns(const float (*rows)[kTilePitch], int width, Column* columns, int v) {
  for (int at = 0; at < width; at += kLanes) {
    Floats square[kLanes];
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + at);
    transpose(square);
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) columns[at + i][v] = square[i];
  }
}

inline void from_columns(const Column* columns, int v, int width, float (*rows)[kTilePitch]) {
  for (int at = 0; at < width; at += kLanes) {
    Floats square[kLanes];
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = columns[at + i][v];
    transpose(square);
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) store(rows[i] + at, square[i]);
  }
}

// Returns whether every element is finite.
inline bool convert_tile(DType dtype, KeyRows source, KeyRange tile, float (*target)[kTilePitch]) {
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

// Dropout on a vector of rows from `first_row`, whose number for the first key is scores[0][place].
template <int kPitch>
FOVEAL_INLINE void drop(const TaskRows& rows, int first_row, KeyRange keys,
                        Floats (*scores)[kPitch], int place) {
  for (int key = 0; key < keys.size(); ++key) {
    scores[key][place] = rows.drop_in_rows(scores[key][place], first_row, keys.first + key);
  }
}

// What the mask and the window do to one panel's scores against some keys of a tile.
class PanelMask {
 public:
  // Returns false if the mask hides every score.
  bool prepare(const TaskRows& rows, int first_row, int row_count, KeyRange keys) {
    keys_ = keys;
    first_keys_ = rows.first_keys() + first_row;
    end_keys_ = rows.end_keys() + first_row;
    crosses_window_ = !rows.seen_by_all(first_row, row_count).covers(keys);
    has_bias_ = false;
    if (!rows.has_bias()) return true;
    MaskEffect effect;
    for (int row = 0; row < row_count; ++row) {
      rows.load_bias(first_row + row, keys, bias_[row], effect);
    }
    has_bias_ = effect.changes_any();
    return !effect.hides_all();
  }

  // To the panel's vector `v`, whose score for the first key is scores[0][place].
  template <int kPitch>
  FOVEAL_INLINE void apply(int v, Floats (*scores)[kPitch], int place) const {
    const KeyRange keys = keys_;
    const int first_row = v * kLanes;
    for (int key = 0; has_bias_ && key < keys.size(); key += kLanes) {
      Floats square[kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(bias_[first_row + i] + key);
      transpose(square);
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        scores[key + i][place] = biased(scores[key + i][place], square[i]);
      }
    }
    if (!crosses_window_) return;
    const auto first = read<Ints>(first_keys_ + first_row);
    const auto end = read<Ints>(end_keys_ + first_row);
    for (int key = 0; key < keys.size(); ++key) {
      scores[key][place] =
          hidden_outside(scores[key][place], Ints{} + (keys.first + key), first, end);
    }
  }

 private:
  alignas(64) float bias_[kPanelRows][kTileKeys];
  KeyRange keys_;
  const int* first_keys_;
  const int* end_keys_;
  bool crosses_window_;
  bool has_bias_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
