// Matrices of 16 by 16 tokens, in registers and in shared memory, and a warp's products with them.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/store_matrices.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/plan.h"
#include "tile/fragments.cuh"

namespace foveal::gpu::delta::chunked {

using TokenMatrix = tile::Accumulator<kChunkTokens>;  // 16 by 16, with tokens along a side
using Tokens = tile::Operand<BFloat16, kChunkTokens>;
using Fragment = std::uint32_t[4];  // 16 by 16 elements of 16 bits

// In bf16: columns 0 to 7 of each row, and then columns 8 to 15.
struct TokenSquare {
  arch::Bytes16 rows[2][kChunkTokens];
};

// How a product takes its right operand.
enum class Form : std::uint8_t { plain, transposed };

FOVEAL_DEVICE Tokens rounded(const TokenMatrix& matrix) {
  Tokens operand;
  operand.round(matrix);
  return operand;
}

FOVEAL_DEVICE float diagonal(const TokenMatrix& matrix, int row) {
  const int in_group = tile::fragment_row(0);
  const float candidate = in_group % 2 == 0 ? matrix.at(row, row, 0) : matrix.at(row, row, 1);
  return arch::shuffle(candidate, tile::kRowLanes * in_group + in_group / 2);
}

// A thread's word of 8 by 8 elements of 16 bits, with all bits set where `holds(row, column)`.
template <class Holds>
FOVEAL_DEVICE std::uint32_t token_mask(const Holds& holds) {
  const int row = tile::fragment_row(0);
  const int column = tile::fragment_column();
  return (holds(row, column) ? 0xFFFFU : 0) | (holds(row, column + 1) ? 0xFFFF0000U : 0);
}

// sum += left * right^T
template <class T>
FOVEAL_DEVICE void add_products(TokenMatrix& sum, const Fragment& left, const Fragment& right) {
  arch::mma<T>(sum.values, left, right[0], right[2]);
  arch::mma<T>(sum.values + 4, left, right[1], right[3]);
}

// Words 0 and 1 then make the product's first 8 columns. `row` is this lane's.
template <Form As>
FOVEAL_DEVICE void load_right(Fragment& words, const void* row) {
  if constexpr (As == Form::plain) {
    arch::load_transposed_matrices(words, row);
  } else {
    arch::load_matrices(words, row);
  }
}

FOVEAL_DEVICE void add_product(float* sum, const Fragment& left, const Fragment& right) {
  arch::mma<BFloat16>(sum, left, right[0], right[1]);
  arch::mma<BFloat16>(sum + 4, left, right[2], right[3]);
}

template <Form As>
FOVEAL_DEVICE void add_product(float* sum, const Fragment& left, const void* right_row) {
  Fragment right;
  load_right<As>(right, right_row);
  add_product(sum, left, right);
}

template <Form As>
FOVEAL_DEVICE const void* lane_row(const TokenSquare& square, unsigned lane) {
  return As == Form::plain ? &square.rows[lane / 16][lane % 16]
                           : &square.rows[lane / 8 % 2][lane / 16 * 8 + lane % 8];
}

template <Form As>
FOVEAL_DEVICE void add_product(float* sum, const Fragment& left, const TokenSquare& right,
                               unsigned lane) {
  add_product<As>(sum, left, lane_row<As>(right, lane));
}

FOVEAL_DEVICE void store_square(TokenSquare& square, const Fragment& words, unsigned lane) {
  arch::store_matrices(&square.rows[lane / 16][lane % 16], words);
}

}  // namespace foveal::gpu::delta::chunked
