// Operands of small whole numbers, whose products every format and every order of sums gets
// exactly.
#pragma once

#include <bit>
#include <cstdint>
#include <random>
#include <type_traits>
#include <vector>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "device.h"

namespace foveal::testing {

// Rows of `depth` numbers from -4 to 4. A and the transpose of B are both kept this way.
struct Matrix {
  Matrix(int rows, int depth, unsigned seed) : rows(rows), depth(depth) {
    std::mt19937 random(seed);
    values = tabulate<int>(rows * depth, [&](int) { return static_cast<int>(random() % 9) - 4; });
  }

  [[nodiscard]] int at(int row, int k) const { return values[row * depth + k]; }

  int rows;
  int depth;
  std::vector<int> values;
};

template <class T>
using Bits = decltype(T::bits);

template <class T>
Bits<T> encode(int value) {
  constexpr int kWidth = 8 * sizeof(T);
  constexpr int kExponentBits = std::is_same_v<T, BFloat16> ? 8 : (std::is_same_v<T, E4M3> ? 4 : 5);
  constexpr int kFractionBits = kWidth - 1 - kExponentBits;
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  if (value == 0) return 0;
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const std::uint32_t magnitude =
      ((bits & 0x7FFFFFFF) >> (23 - kFractionBits)) - ((127 - kBias) << kFractionBits);
  return static_cast<Bits<T>>((value < 0 ? 1 << (kWidth - 1) : 0) | magnitude);
}

template <class T>
std::vector<Bits<T>> encode(const Matrix& matrix) {
  return tabulate<Bits<T>>(matrix.rows * matrix.depth,
                           [&](int i) { return encode<T>(matrix.values[i]); });
}

inline std::vector<float> reference_product(const Matrix& a, const Matrix& b, double start = 0) {
  return tabulate<float>(a.rows * b.rows, [&](int i) {
    double sum = start;
    for (int k = 0; k < a.depth; ++k) sum += a.at(i / b.rows, k) * b.at(i % b.rows, k);
    return sum;
  });
}

template <int Count>
FOVEAL_DEVICE void pin_all(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) arch::pin(d[i]);
}

// Writes a warpgroup's accumulator as a row-major matrix.
template <int Count>
FOVEAL_DEVICE void write_accumulator(const float (&d)[Count], float* out) {
  const int warp = arch::thread_index() / 32 % 4;
  const int lane = arch::thread_index() % 32;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int row = 16 * warp + lane / 4 + 8 * (i / 2 % 2);
    out[row * 2 * Count + 8 * (i / 4) + 2 * (lane % 4) + i % 2] = d[i];
  }
}

// A descriptor's start field for a place in shared memory.
FOVEAL_DEVICE std::uint64_t start_field(const void* pointer) {
  return (arch::shared_address(pointer) & 0x3FFFF) >> 4;
}

}  // namespace foveal::testing
