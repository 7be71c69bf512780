// A mask or a block pattern as bits, for backward passes that own queries or keys.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/context.h"

namespace foveal::gpu {

// Which streamed tokens a mask or a block pattern shows to each cell, a run of owned tokens that
// it treats alike.
struct PairBits {
  std::uint32_t* words = nullptr;  // null if there is neither
  Strides strides{};               // `token` steps through cells; 0 along an axis that broadcasts
  Divisor cell_tokens{kMaxTokens};
  int first_cell = 0;  // earlier ones are not stored

  [[nodiscard]] constexpr std::uint32_t* of_cell(int batch, int cell, int query_head) const {
    return words + strides.offset(batch, cell - first_cell, query_head);
  }
};

// The scratch that a backward pass may take for its bits, and again for its splits: half of q, k
// and v.
constexpr std::int64_t spare_bytes(const AttentionProblem& problem) {
  return problem.q_shape().rows() * problem.head_dim +
         problem.k_shape().rows() * (problem.head_dim + problem.value_dim);
}

// Digests the problem's element mask or block pattern for one side. Bits that would outgrow the
// inputs are found for one band of owned tiles at a time, in the same memory.
class PairDigest {
 public:
  static constexpr int kTileTokens = 64;

  PairDigest(const AttentionProblem& problem, bool owns_keys, const Context& context);

  [[nodiscard]] int band_tiles() const { return band_tiles_; }

  [[nodiscard]] PairBits find_bits(TokenRange tiles, void* stream) const;

 private:
  const AttentionProblem& problem_;
  bool owns_keys_;
  RowsShape shape_{};  // of a band's bits, in cells and words; 1 along an axis that broadcasts
  PairBits bits_{};
  int band_tiles_ = 0;
};

}  // namespace foveal::gpu
