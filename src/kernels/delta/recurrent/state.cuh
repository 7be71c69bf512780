// One thread's part of a recurrent state, and its way to and from a pool.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/delta/recurrent/access.h"
#include "kernels/delta/recurrent/config.h"
#include "tile/elements.cuh"

namespace foveal::gpu::delta {

template <class Shape, PoolAccess Access>
class StateTile {
 public:
  // [square][row][key]. What lies outside the head starts as zero, and is never stored.
  float elements[Shape::kSquares][kSquare][kSquare] = {};

  FOVEAL_DEVICE StateTile(const DeltaProblem& problem, const Work<Shape>& work)
      : problem_(problem), work_(work) {}

  FOVEAL_DEVICE void load(const StatePool& pool, int slot) {
    if constexpr (Access == PoolAccess::scattered) {
      tile::with_elements(pool.data, pool.dtype, [&](const auto* data) {
        for_each_element(pool, slot, [&](float& element, std::int64_t offset) {
          element = arch::to_float(data[offset]);
        });
      });
    } else if constexpr (kWide) {
      for_each_line(pool, slot, [&](int square, int line, const char* address) {
        const arch::Bytes16 words = kStreamStateLoads
                                        ? arch::load_streaming(address)
                                        : *reinterpret_cast<const arch::Bytes16*>(address);
#pragma unroll
        for (int i = 0; i < kSquare; ++i) {
          element_of_line(square, line, i) = arch::float_from_bits(words.words[i]);
        }
      });
    } else {
      NarrowLines lines = {};
      for_each_line(pool, slot, [&](int square, int line, const char* address) {
        lines[square][line] = tile::load_vector<2>(reinterpret_cast<const std::uint32_t*>(address));
      });
      pool.dtype == DType::float16 ? widen<Half>(lines) : widen<BFloat16>(lines);
    }
  }

  FOVEAL_DEVICE void store(const StatePool& pool, int slot) {
    if constexpr (Access == PoolAccess::scattered) {
      for_each_element(pool, slot, [&](float element, std::int64_t offset) {
        tile::store_as<1>(pool.data, pool.dtype, offset, {element});
      });
    } else if constexpr (kWide) {
      store_lines<DType::float32>(pool, slot);
    } else if (pool.dtype == DType::float16) {
      store_lines<DType::float16>(pool, slot);
    } else {
      store_lines<DType::bfloat16>(pool, slot);
    }
  }

 private:
  static constexpr bool kWide = Access == PoolAccess::keys_32 || Access == PoolAccess::values_32;
  static constexpr bool kAlongKeys = Access == PoolAccess::keys_32 || Access == PoolAccess::keys_16;

  using NarrowLines = tile::Vector<std::uint32_t, 2>[Shape::kSquares][kSquare];

  FOVEAL_DEVICE float& element_of_line(int square, int line, int index) {
    return kAlongKeys ? elements[square][line][index] : elements[square][index][line];
  }

  [[nodiscard]] FOVEAL_DEVICE bool inside(int square, int row, int key) const {
    return work_.own_rows() + row < problem_.value_dim &&
           work_.own_keys(square) + key < problem_.key_dim;
  }

  // Calls `visit(square, line, address)` for those inside the head.
  template <class Visit>
  FOVEAL_DEVICE void for_each_line(const StatePool& pool, unsigned slot, const Visit& visit) {
    constexpr int kBytes = kWide ? 4 : 2;
    const std::int64_t line_stride = kAlongKeys ? pool.value_stride : pool.key_stride;
    const unsigned first_line = kAlongKeys ? work_.own_rows() : work_.own_keys(0);
    const unsigned in_line = kAlongKeys ? work_.own_keys(0) : work_.own_rows();
    const std::int64_t offset = pool.offset(slot, work_.head) + first_line * line_stride + in_line;
    char* address = static_cast<char*>(pool.data) + offset * kBytes;
    const std::int64_t square_bytes = (kAlongKeys ? 1 : line_stride) * Shape::kSquareStep * kBytes;
#pragma unroll
    for (int line = 0; line < kSquare; ++line, address += line_stride * kBytes) {
#pragma unroll
      for (int square = 0; square < Shape::kSquares; ++square) {
        if (inside(square, 0, 0)) visit(square, line, address + square * square_bytes);
      }
    }
  }

  template <class Visit>
  FOVEAL_DEVICE void for_each_element(const StatePool& pool, int slot, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < Shape::kSquares * kSquare; ++i) {
      const int square = i / kSquare;
      const int key = i % kSquare;
      const std::int64_t offset =
          pool.offset(slot, work_.head, work_.own_rows(), work_.own_keys(square) + key);
#pragma unroll
      for (int row = 0; row < kSquare; ++row) {
        if (inside(square, row, key)) {
          visit(elements[square][row][key], offset + row * pool.value_stride);
        }
      }
    }
  }

  template <class T>
  FOVEAL_DEVICE void widen(const NarrowLines& lines) {
#pragma unroll
    for (int i = 0; i < Shape::kSquares * kSquare * kSquare; ++i) {
      const int square = i / (kSquare * kSquare);
      const int line = i / kSquare % kSquare;
      const std::uint32_t pair = lines[square][line].elements[i % kSquare / 2];
      element_of_line(square, line, i % kSquare) =
          arch::to_float(T{static_cast<std::uint16_t>(pair >> (i % 2 * 16))});
    }
  }

  template <DType Type>
  FOVEAL_DEVICE void store_lines(const StatePool& pool, int slot) {
    for_each_line(pool, slot, [&](int square, int line, char* address) {
      float values[kSquare];
#pragma unroll
      for (int i = 0; i < kSquare; ++i) values[i] = element_of_line(square, line, i);
      tile::store_as(address, Type, 0, values);
    });
  }

  const DeltaProblem& problem_;
  const Work<Shape>& work_;
};

}  // namespace foveal::gpu::delta
