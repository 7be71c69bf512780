// Up to 128 keys with a lane each, for the indexers. A product is summed in the order of its
// channels, so it does not depend on the queries and keys that are multiplied beside it.
#pragma once

#include "core/paged_problem.h"
#include "cpu/simd/elements.h"

namespace foveal::cpu::FOVEAL_ISA {

class KeyStrips {
 public:
  // A micro-kernel keeps kBatchRows x kStrip sums in registers.
  static constexpr int kBatchRows = kLanes == 16 ? 4 : 2;
  static constexpr int kStrip = 4;
  static constexpr int kStripKeys = kStrip * kLanes;
  static constexpr int kKeys = kListBlockKeys;
  static_assert(kKeys % kStripKeys == 0);

  // `row_of(key)` points to its channels. In the last strip, the last key stands in for those past
  // `count`.
  template <class RowOf>
  void load(int count, int width, RowOf row_of) {
    width_ = width;
    for (int first = 0; first / kStripKeys * kStripKeys < count; first += kLanes) {
      for (int at = 0; at < width; at += kLanes) {
        Floats square[kLanes];
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_from_row(row_of(smaller(first + i, count - 1)), at, width);
        }
        transpose(square);
        FOVEAL_UNROLL
        for (int i = 0; i < kLanes; ++i) vector_at(first, at + i) = square[i];
      }
    }
  }

  // A vector's worth of keys, from `first`.
  void scale(int first, Floats factors) {
    for (int d = 0; d < width_; ++d) vector_at(first, d) *= factors;
  }

  // Adds the products with the strip that starts at key `first`.
  template <int kRows>
  FOVEAL_INLINE void multiply(const float (*queries)[kMaxHeadSize], int first,
                              Floats (&sums)[kRows][kStrip]) const {
    const auto& strip = keys_[first / kStripKeys];
    for (int d = 0; d < width_; ++d) {
      FOVEAL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FOVEAL_UNROLL
        for (int i = 0; i < kStrip; ++i) sums[r][i] += splat(queries[r][d]) * strip[d][i];
      }
    }
  }

 private:
  Floats& vector_at(int first, int channel) {
    return keys_[first / kStripKeys][channel][first / kLanes % kStrip];
  }

  Floats keys_[kKeys / kStripKeys][kMaxHeadSize][kStrip];
  int width_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
