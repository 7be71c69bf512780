// A warp's 16 rows of a state, between its accumulator and a pool.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/records.h"
#include "kernels/delta/chunked/stored_number.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/narrow_row.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

struct StateRows {
  int head;
  int first_row;
  int end_row;  // of the state; rows and keys past the end stay zero
  int keys;     // a multiple of 8

  template <int KeyDim>
  FOVEAL_DEVICE void load(tile::Accumulator<KeyDim>& state, const StatePool& pool, int slot) const {
    if (pool.dtype == DType::float32 && has_runs_of<2>(pool)) [[likely]] {
      return for_each_pair<float>(state, pool, slot, 1,
                                  [](float& left, float& right, float* first, float*) {
                                    const auto pair = tile::load_vector<2>(first);
                                    left = pair.elements[0];
                                    right = pair.elements[1];
                                  });
    }
    // 16-bit elements are widened apart, so that no load waits for another.
    const auto load_each = [&]<class Bits>(Bits) {
      for_each_pair<Bits>(state, pool, slot, pool.key_stride,
                          [](float& left, float& right, const Bits* first, const Bits* second) {
                            left = arch::float_from_bits(*first);
                            right = arch::float_from_bits(*second);
                          });
    };
    if (pool.dtype == DType::float32) return load_each(std::uint32_t{});
    load_each(std::uint16_t{});
    state.update(
        [&](float bits) { return StoredNumber{arch::float_bits(bits)}.value(pool.dtype); });
  }

  template <int KeyDim>
  FOVEAL_DEVICE void store(tile::Accumulator<KeyDim>& state, const StatePool& pool,
                           int slot) const {
    const bool wide = pool.dtype == DType::float32;
    if (wide && has_runs_of<2>(pool)) {
      return for_each_pair<float>(state, pool, slot, 1,
                                  [](float left, float right, float* first, float*) {
                                    tile::store_vector<2>(first, {{left, right}});
                                  });
    }
    if (!wide && has_runs_of<4>(pool)) return store_narrow_runs(state, pool, slot);
    if (wide) {
      return for_each_pair<float>(state, pool, slot, pool.key_stride,
                                  [](float left, float right, float* first, float* second) {
                                    *first = left;
                                    *second = right;
                                  });
    }
    for_each_pair<std::uint16_t>(
        state, pool, slot, pool.key_stride,
        [&](float left, float right, std::uint16_t* first, std::uint16_t* second) {
          const std::uint32_t pair = narrow_pair(pool, left, right);
          *first = static_cast<std::uint16_t>(pair);
          *second = static_cast<std::uint16_t>(pair >> 16);
        });
  }

  template <int KeyDim>
  FOVEAL_DEVICE void load(tile::Accumulator<KeyDim>& state, const WideSquares& pool,
                          int slot) const {
    for_each_square(state, pool, slot, [](float* values, const WideSquare& square, int lane) {
      load_wide(values, square, lane);
    });
  }

  template <int KeyDim>
  FOVEAL_DEVICE void store(tile::Accumulator<KeyDim>& state, const WideSquares& pool,
                           int slot) const {
    for_each_square(state, pool, slot, [](const float* values, WideSquare& square, int lane) {
      store_wide(square, values, lane);
    });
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
  // Whether that many neighbouring keys can move in one access.
  template <int Count>
  FOVEAL_DEVICE static bool has_runs_of(const StatePool& pool) {
    const std::int64_t strides = pool.slot_stride | pool.head_stride | pool.value_stride;
    return pool.key_stride == 1 && strides % Count == 0 &&
           reinterpret_cast<std::uintptr_t>(pool.data) % 8 == 0;
  }

  FOVEAL_DEVICE static std::uint32_t narrow_pair(const StatePool& pool, float left, float right) {
    return pool.dtype == DType::float16 ? arch::pack<Half>(left, right)
                                        : arch::pack<BFloat16>(left, right);
  }

  template <int KeyDim>
  FOVEAL_DEVICE void store_narrow_runs(const tile::Accumulator<KeyDim>& state,
                                       const StatePool& pool, int slot) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int value = first_row + tile::fragment_row(row);
      tile::store_narrow_row<KeyDim>(
          static_cast<std::uint16_t*>(pool.data) + pool.offset(slot, head, value),
          value < end_row ? keys : 0, [&](int group) {
            return narrow_pair(pool, state.at(row, group, 0), state.at(row, group, 1));
          });
    }
  }

  template <int KeyDim, class Visit>
  FOVEAL_DEVICE void for_each_square(tile::Accumulator<KeyDim>& state, const WideSquares& pool,
                                     int slot, const Visit& visit) const {
    if (first_row >= end_row) return;
    WideSquare* const squares = pool.at(slot, head, first_row / kSquareSide);
#pragma unroll
    for (int step = 0; step < KeyDim / kSquareSide; ++step)
      if (step < pool.columns) visit(state.values + 8 * step, squares[step], tile::lane_index());
  }

  // Calls `visit(left, right, left's address, right's address)`. This runs once, from cold caches,
  // so its time goes by the length of its code.
  template <class T, int KeyDim, class Visit>
  FOVEAL_DEVICE void for_each_pair(tile::Accumulator<KeyDim>& state, const StatePool& pool,
                                   int slot, std::int64_t key_stride, const Visit& visit) const {
    const int value = first_row + tile::fragment_row(0);
    T* const first =
        static_cast<T*>(pool.data) + pool.offset(slot, head, value, tile::fragment_column());
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int own_keys = value + 8 * row < end_row ? keys : 0;
      T* own = first + 8 * row * pool.value_stride;
#pragma unroll
      for (int group = 0; group < KeyDim / 8; ++group, own += 8 * key_stride) {
        if (8 * group < own_keys)
          visit(state.at(row, group, 0), state.at(row, group, 1), own, own + key_stride);
      }
    }
  }
};

}  // namespace foveal::gpu::delta::chunked
