// A thread's share of a tile of the bias, straight from global memory.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/forward/short_keys/params.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::forward::short_keys {

// Where a thread's two rows of the bias have its first key of a sequence's first piece.
struct BiasRows {
  const char* rows[tile::kThreadRows];
  int keys;  // that can be read from there
};

// `T` is the inputs' type.
template <class T, int Pieces>
class BiasTile {
 public:
  using Logits = tile::Accumulator<Pieces * kPieceKeys>;

  // A 16-bit bias is asked for here, ahead of the scores. Past its end it is 0.
  FOVEAL_DEVICE void request(const BiasRows& bias, int first_key) {
    for_each_run<sizeof(T)>(
        bias, first_key, [&](int row, int piece, const char* run, bool present) {
          words_[row][piece] =
              present ? tile::load_vector<4>(reinterpret_cast<const std::uint32_t*>(run)) : Words{};
        });
  }

  // Returns whether this thread's share may hide a key.
  FOVEAL_DEVICE bool may_hide() const {
    std::uint32_t zeros[tile::kThreadRows]{};  // until they meet an infinity
#pragma unroll
    for (int i = 0; i < 4 * Pieces; ++i) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row)
        zeros[row] = arch::multiply_pairs<T>(zeros[row], words_[row][i / 4].elements[i % 4]);
    }
    return ((zeros[0] | zeros[1]) & 0x7FFF7FFFU) != 0;
  }

  template <bool MayHide>
  FOVEAL_DEVICE void add_requested(Logits& logits) const {
#pragma unroll
    for (int i = 0; i < Logits::kValues; ++i) {
      const int group = i / 4;
      add<MayHide>(logits.values[i],
                   tile::unpack<T>(words_[i / 2 % 2][group / 4].elements[group % 4], i % 2));
    }
  }

  FOVEAL_DEVICE static void add_wide(Logits& logits, const BiasRows& bias, int first_key) {
    for_each_run<sizeof(float)>(
        bias, first_key, [&](int row, int piece, const char* run, bool present) {
          if (!present) return;
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto four = tile::load_vector<4>(reinterpret_cast<const float*>(run) + 4 * half);
#pragma unroll
            for (int i = 0; i < 4; ++i)
              add<true>(logits.at(row, 4 * piece + 2 * half + i / 2, i % 2), four.elements[i]);
          }
        });
  }

 private:
  using Words = tile::Vector<std::uint32_t, 4>;

  // A hidden key's score may be NaN.
  template <bool MayHide>
  FOVEAL_DEVICE static void add(float& logit, float addend) {
    logit = MayHide && addend == -kInfinity ? addend : logit + addend;
  }

  template <int Bytes, class Visit>
  FOVEAL_DEVICE static void for_each_run(const BiasRows& bias, int first_key, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < tile::kThreadRows * Pieces; ++i) {
      const int row = i % tile::kThreadRows;
      const int key = first_key + i / tile::kThreadRows * kPieceKeys;
      visit(row, i / tile::kThreadRows, bias.rows[row] + key * Bytes, key < bias.keys);
    }
  }

  Words words_[tile::kThreadRows][Pieces];
};

}  // namespace foveal::gpu::forward::short_keys
