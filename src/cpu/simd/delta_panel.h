// Some rows of a recurrent state, held with one row in each lane: products with q and k then need
// no sums across lanes. A panel fits the first-level cache.
#pragma once

#include <cstdint>

#include "core/delta_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/delta_tokens.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

// A panel's place in the pools, and in the arrays of a DeltaToken.
struct PanelShape {
  int head;
  int first_row;
  int first_task_row;
  int rows;
  int keys;
};

class StatePanel {
 public:
  static constexpr int kVectors = kLanes == 16 ? 2 : 4;
  static constexpr int kRows = kVectors * kLanes;
  static_assert(kDeltaRowStep % kRows == 0);

  // Without a slot, the state is zero.
  void load_from(const StatePool& pool, int slot, const PanelShape& shape) {
    shape_ = shape;
    if (slot == kNoSlot || shape.rows < kRows) {
      __builtin_memset(static_cast<void*>(columns_), 0, sizeof(columns_[0]) * shape.keys);
    }
    if (slot == kNoSlot) return;
    for_each_square(pool, slot, [&](const auto* first, int key, int vector, int keys, int rows) {
      if (pool.key_stride != 1) {
        for (int i = 0; i < keys; ++i) {
          columns_[key + i][vector] =
              load_some(first + i * pool.key_stride, pool.value_stride, rows);
        }
        return;
      }
      Floats square[kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < rows ? load_some(first + i * pool.value_stride, 1, keys) : Floats{};
      }
      transpose(square);
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) columns_[key + i][vector] = square[i];
    });
  }

  void store_to(const StatePool& pool, std::int64_t slot) const {
    if (slot < 0 || slot >= pool.slots) return;
    for_each_square(pool, slot, [&](auto* first, int key, int vector, int keys, int rows) {
      if (pool.key_stride != 1) {
        for (int i = 0; i < keys; ++i) {
          store_some(first + i * pool.key_stride, pool.value_stride, rows,
                     columns_[key + i][vector]);
        }
        return;
      }
      Floats square[kLanes];
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = columns_[key + i][vector];
      transpose(square);
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < rows) store_some(first + i * pool.value_stride, 1, keys, square[i]);
      }
    });
  }

  // Runs `count` tokens, and calls `emit(index, vector, output)` for each vector of rows.
  // One pass over the panel adds the last token's write, decays, and multiplies by k and q.
  template <class Emit>
  void advance(const DeltaToken* tokens, int count, Emit emit) {
    Floats update[kVectors] = {};
    const float* last_key = tokens[0].key;  // any key: its update is zero
    for (int index = 0; index < count; ++index) {
      const DeltaToken& token = tokens[index];
      Floats recalled[kVectors] = {};
      Floats output[kVectors] = {};
      for (int key = 0; key < shape_.keys; ++key) {
        const Floats written = splat(last_key[key]);
        const Floats decay = splat(token.decay[key]);
        const Floats key_element = splat(token.key[key]);
        const Floats query_element = splat(token.query[key]);
        FOVEAL_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const Floats state = (columns_[key][i] + update[i] * written) * decay;
          columns_[key][i] = state;
          recalled[i] += state * key_element;
          output[i] += state * query_element;
        }
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (i * kLanes >= shape_.rows) break;
        const int row = shape_.first_task_row + i * kLanes;
        update[i] = load(token.beta + row) * (load(token.value + row) - recalled[i]);
        emit(index, i, output[i] + update[i] * token.query_dot_key);
      }
      last_key = token.key;
    }
    for (int key = 0; key < shape_.keys; ++key) {
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) columns_[key][i] += update[i] * last_key[key];
    }
  }

  [[nodiscard]] const PanelShape& shape() const { return shape_; }

 private:
  // Calls `function(first element, key, vector, keys, rows)` for squares of up to kLanes a side.
  template <class Function>
  FOVEAL_INLINE void for_each_square(const StatePool& pool, std::int64_t slot,
                                     Function function) const {
    with_typed(pool.data, pool.dtype, [&](auto* data) {
      data += slot * pool.slot_stride + shape_.head * pool.head_stride;
      for (int row = 0; row < shape_.rows; row += kLanes) {
        for (int key = 0; key < shape_.keys; key += kLanes) {
          function(data + (shape_.first_row + row) * pool.value_stride + key * pool.key_stride, key,
                   row / kLanes, smaller(kLanes, shape_.keys - key),
                   smaller(kLanes, shape_.rows - row));
        }
      }
    });
  }

  Floats columns_[kMaxDeltaHeadSize][kVectors];
  PanelShape shape_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
