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

  // Runs `count` tokens, and calls `emit(index, vector, output, residual)` for each vector of rows.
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
        const int row = task_row(i);
        const Floats residual = load(token.value + row) - recalled[i];
        update[i] = load(token.beta + row) * residual;
        emit(index, i, output[i] + update[i] * token.query_dot_key, residual);
      }
      last_key = token.key;
    }
    for (int key = 0; key < shape_.keys; ++key) {
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) columns_[key][i] += update[i] * last_key[key];
    }
  }

  // For a panel that holds a state's gradient, and tokens whose `value` is d_out: runs them last to
  // first, and calls `emit(index, vector, d_update)`. A pass finishes one token and starts the
  // next.
  template <class Emit>
  void retreat(const DeltaToken* tokens, int count, Emit emit) {
    Floats d_value[kVectors] = {};
    for (int index = count - 1; index >= 0; --index) {
      const DeltaToken& token = tokens[index];
      const DeltaToken* later = index + 1 < count ? &token + 1 : nullptr;
      Floats d_out[kVectors] = {};
      Floats d_update[kVectors] = {};
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (i * kLanes < shape_.rows) d_out[i] = load(token.value + task_row(i));
      }
      for (int key = 0; key < shape_.keys; ++key) {
        const Floats written = splat(later != nullptr ? later->key[key] : 0);
        const Floats decay = splat(later != nullptr ? later->decay[key] : 1);
        FOVEAL_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          Floats& element = columns_[key][i];
          element = (element - d_value[i] * written) * decay + d_out[i] * token.query[key];
          d_update[i] += element * token.key[key];
        }
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        if (i * kLanes >= shape_.rows) break;
        d_value[i] = load(token.beta + task_row(i)) * d_update[i];
        emit(index, i, d_update[i]);
      }
    }
    for (int key = 0; key < shape_.keys; ++key) {
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        columns_[key][i] = (columns_[key][i] - d_value[i] * tokens->key[key]) * tokens->decay[key];
      }
    }
  }

  [[nodiscard]] const PanelShape& shape() const { return shape_; }

 private:
  [[nodiscard]] int task_row(int vector) const { return shape_.first_task_row + vector * kLanes; }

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

// The panel that starts at a task's row `row`.
FOVEAL_INLINE PanelShape panel_of(const DeltaProblem& problem, const DeltaTask& task, int row) {
  return {.head = task.head,
          .first_row = task.first_row + row,
          .first_task_row = row,
          .rows = smaller(StatePanel::kRows, task.row_count - row),
          .keys = problem.key_dim};
}

}  // namespace foveal::cpu::FOVEAL_ISA
