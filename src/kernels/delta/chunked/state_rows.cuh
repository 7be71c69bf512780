// A warp's 16 rows of a state, between its accumulator and a pool.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "foveal/tensor.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::chunked {

struct StateRows {
  int head;
  int first_row;
  int end_row;  // of the state; rows and keys past the end stay zero
  int keys;     // a multiple of 8

  template <int KeyDim>
  FOVEAL_DEVICE void load(tile::Accumulator<KeyDim>& state, const StatePool& pool, int slot) const {
    if (has_fp32_pairs(pool)) {
      for_each_pair(state, pool, slot, 1, [&](float& left, float& right, std::int64_t offset) {
        const auto pair = tile::load_vector<2>(static_cast<const float*>(pool.data) + offset);
        left = pair.elements[0];
        right = pair.elements[1];
      });
      return;
    }
    tile::with_elements(pool.data, pool.dtype, [&](const auto* data) {
      for_each_pair(state, pool, slot, pool.key_stride,
                    [&](float& left, float& right, std::int64_t offset) {
                      left = arch::to_float(data[offset]);
                      right = arch::to_float(data[offset + pool.key_stride]);
                    });
    });
  }

  template <int KeyDim>
  FOVEAL_DEVICE void store(tile::Accumulator<KeyDim>& state, const StatePool& pool,
                           int slot) const {
    if (has_fp32_pairs(pool)) {
      for_each_pair(state, pool, slot, 1, [&](float left, float right, std::int64_t offset) {
        tile::store_vector<2>(static_cast<float*>(pool.data) + offset, {{left, right}});
      });
      return;
    }
    const auto store_each = [&](DType dtype) {
      for_each_pair(state, pool, slot, pool.key_stride,
                    [&](float left, float right, std::int64_t offset) {
                      tile::store_as<1>(pool.data, dtype, offset, {left});
                      tile::store_as<1>(pool.data, dtype, offset + pool.key_stride, {right});
                    });
    };
    if (pool.dtype == DType::float32) return store_each(DType::float32);
    store_each(pool.dtype == DType::float16 ? DType::float16 : DType::bfloat16);
  }

  template <int KeyDim>
  FOVEAL_DEVICE void set_identity(tile::Accumulator<KeyDim>& state) const {
#pragma unroll
    for (int i = 0; i < tile::Accumulator<KeyDim>::kValues; ++i) {
      const int row = first_row + tile::fragment_row(i / 2 % 2);
      state.values[i] = row == i / 4 * 8 + tile::fragment_column() + i % 2 ? 1 : 0;
    }
  }

 private:
  FOVEAL_DEVICE static bool has_fp32_pairs(const StatePool& pool) {
    const std::int64_t multiples = reinterpret_cast<std::intptr_t>(pool.data) / 4 |
                                   pool.slot_stride | pool.head_stride | pool.value_stride;
    return pool.dtype == DType::float32 && pool.key_stride == 1 && multiples % 2 == 0;
  }

  template <int KeyDim, class Visit>
  FOVEAL_DEVICE void for_each_pair(tile::Accumulator<KeyDim>& state, const StatePool& pool,
                                   int slot, std::int64_t key_stride, const Visit& visit) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int value = first_row + tile::fragment_row(row);
      const int own_keys = value < end_row ? keys : 0;
      std::int64_t offset = pool.offset(slot, head, value, tile::fragment_column());
#pragma unroll
      for (int group = 0; group < KeyDim / 8; ++group, offset += 8 * key_stride) {
        if (8 * group < own_keys) visit(state.at(row, group, 0), state.at(row, group, 1), offset);
      }
    }
  }
};

}  // namespace foveal::gpu::delta::chunked
