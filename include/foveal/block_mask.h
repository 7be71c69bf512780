#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "foveal/tensor.h"

namespace foveal {

// Which blocks of the score matrix exist. There are ceil(Lq / block_rows) rows of blocks, and
// ceil(Lk / block_keys) columns. Give `keep`, or `indices`, or `indices` and `indptr`.
// A column listed twice counts once, and a negative one pads.
struct BlockMask {
  std::int64_t block_rows = 64;
  std::int64_t block_keys = 64;

  std::optional<Tensor> keep{};     // boolean [B or 1, H or 1, rows, columns]
  std::optional<Tensor> indices{};  // [B or 1, H or 1, rows, any], or [blocks] with indptr
  std::optional<Tensor> counts{};   // as indices without its last axis; later entries are not read
  std::optional<Tensor> indptr{};   // [rows + 1] offsets, for every batch entry and head (BSR)

  // Boolean [masks, block_rows, block_keys], true where a block's score is visible. With indptr,
  // each entry has its own. Lists name theirs in `inner_indices`: [B or 1, H or 1, rows, as
  // indices], negative for a block that is wholly visible.
  std::optional<Tensor> inner{};
  std::optional<Tensor> inner_indices{};

  std::optional<Tensor> kv_block_sizes{};  // [columns]; a block's later keys are padding

  // What the mask was made for. If given, a call with other lengths is refused.
  std::optional<std::array<std::int64_t, 2>> shape{};  // (Lq, Lk)
  std::optional<std::int64_t> kv_blocks{};             // columns
};

}  // namespace foveal
