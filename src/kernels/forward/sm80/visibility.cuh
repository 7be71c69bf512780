// Hides the scores that a row must not see, and adds its biases.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "foveal/tensor.h"
#include "kernels/forward/sm80/key_walk.cuh"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/queries.cuh"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/key_bits.h"
#include "tile/logits.cuh"
#include "tile/masks.cuh"

namespace foveal::gpu::forward::sm80 {

FOVEAL_DEVICE tile::VisibleColumns own_columns(TileBits keys) {
  const auto side = [&](int first) {
    // The product gathers every eighth bit of the two halves into its top byte.
    constexpr std::uint32_t kEveryEighth = 0x01010101;
    const std::uint32_t low = keys.halves[0] >> first & kEveryEighth;
    const std::uint32_t high = keys.halves[1] >> first & kEveryEighth;
    return (low + 16 * high) * 0x01020408 >> 24;
  };
  return {{side(tile::fragment_column()), side(tile::fragment_column() + 1)}};
}

// The same from a row of KeyBits, for a tile that starts on a multiple of its size.
FOVEAL_DEVICE tile::VisibleColumns own_columns(const std::uint32_t* row, unsigned first_key) {
  const auto words = tile::load_vector<2>(span_of(row, first_key) + tile::fragment_column());
  const unsigned shift = first_key % tile::kSpanKeys / 8;
  return {{words.elements[0] >> shift, words.elements[1] >> shift}};
}

// The tile's columns from this one on hold the keys from `key` on.
FOVEAL_DEVICE int column_of(const Note& note, int key) {
  int column = 0;
#pragma unroll
  for (int piece = 0; piece < kTilePieces; ++piece) {
    const int within = key - note.first_keys[piece];
    if (within >= 0) column = piece * kPieceKeys + std::min(within, +kPieceKeys);
  }
  return column;
}

template <class S>
FOVEAL_DEVICE void hide_keys(typename S::Scores& scores, const Params& params, const S& shared,
                             const Note& note, int warp) {
  constexpr int kRows = S::kThreadRows;
  const auto row_of = [&](int i) { return warp * S::kWarpRows + tile::fragment_row(i); };
  tile::VisibleColumns visible[kRows];
  const auto keep = [&](const auto& columns_of) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const tile::VisibleColumns columns = columns_of(row_of(i));
      visible[i].sides[0] &= columns.sides[0];
      visible[i].sides[1] &= columns.sides[1];
    }
  };
  const tile::VisibleColumns present = own_columns(note.present);
#pragma unroll
  for (int i = 0; i < kRows; ++i) visible[i] = present;

  if ((note.flags & Note::kEdge) != 0) {
    keep([&](int row) {
      const Work& work = shared.work;
      const int token = seeing_token(params, work, row);
      return tile::VisibleColumns::between(column_of(note, work.window.begin + token),
                                           column_of(note, work.window.end + token));
    });
  }
  if ((note.flags & Note::kMasked) != 0) {
    const ElementMask& bias = params.mask.bias;
    if (params.walk == Walk::kLists) {
      const std::int64_t offset = std::int64_t{note.tile_idx} * params.lists.inner_rows;
      keep([&](int row) {
        return own_columns(static_cast<const TileBits*>(shared.mask_rows[row])[offset]);
      });
    } else if (bias.data == nullptr) {
      keep([&](int row) {
        return own_columns(static_cast<const std::uint32_t*>(shared.mask_rows[row]),
                           note.first_keys[0]);
      });
    } else {
      const auto add_biases = [&]<class Bias>(Bias /*type*/) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          // Without a branch, ptxas starts every row's loads at once, and spills.
          if (!arch::any_lane((visible[i].sides[0] | visible[i].sides[1]) != 0)) continue;
          tile::add_bias(scores[i / 2], i % 2, visible[i],
                         static_cast<const Bias*>(shared.mask_rows[row_of(i)]) +
                             note.first_keys[0] * bias.key_stride);
        }
      };
      S::kScaled || bias.dtype == DType::float32 ? add_biases(0.0F)
                                                 : add_biases(typename S::Operand{});
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) tile::hide(scores[i / 2], i % 2, visible[i]);
}

}  // namespace foveal::gpu::forward::sm80
