// A block mask, after validation. Its functions clamp, so no kernel indexes with a user's number.
#pragma once

#include <cstdint>

#include "core/views.h"

namespace foveal {

// One row of blocks, as entries that each name a column or nothing.
struct BlockRow {
  std::int64_t offset = 0;  // in elements of `keep` or `indices`; in entries for BSR
  int entries = 0;
  std::int64_t inner_offset = 0;  // in elements of `inner_indices`
};

// In each Strides, `token` steps through rows of blocks, and an axis that broadcasts has 0.
struct BlockPattern {
  int block_rows = 0;  // 0 if there is no pattern
  int block_keys = 0;
  int rows = 0;
  int columns = 0;

  // Either a map, or lists. The stride of `indices` is along a list.
  const std::uint8_t* keep = nullptr;
  std::int64_t keep_stride = 0;
  IndexVector indices{};
  Strides strides{};
  int list_length = 0;  // of every row, or of all rows together for BSR; `columns` for a map

  IndexVector counts{};  // its stride is 1
  Strides count_strides{};

  IndexVector indptr{};

  // BSR has an inner mask for each entry. Lists name theirs in `inner_indices`, whose stride is
  // along a list.
  const std::uint8_t* inner = nullptr;  // `batch` steps through masks, and `head` through keys
  Strides inner_strides{};
  IndexVector inner_indices{};
  Strides inner_index_strides{};
  int inner_count = 0;

  IndexVector key_sizes{};
  std::int64_t most_key_size = 0;  // the block as given, which may exceed `block_keys`

  [[nodiscard]] constexpr bool present() const { return block_rows > 0; }

  [[nodiscard]] constexpr bool varies_by_batch() const {
    return strides.batch != 0 || count_strides.batch != 0 || inner_index_strides.batch != 0;
  }

  [[nodiscard]] constexpr bool varies_by_head() const {
    return strides.head != 0 || count_strides.head != 0 || inner_index_strides.head != 0;
  }

  [[nodiscard]] constexpr BlockRow row(int batch, int row_idx, int head) const {
    if (indptr.present()) {
      const TokenRange range = token_range(indptr, row_idx, list_length);
      return {range.first, range.count};
    }
    return {strides.offset(batch, row_idx, head),
            counts.present()
                ? counts.clamped(count_strides.offset(batch, row_idx, head), 0, list_length)
                : list_length,
            inner_index_strides.offset(batch, row_idx, head)};
  }

  // -1 if the entry names no column. Several entries of a row may name the same.
  [[nodiscard]] constexpr int column(const BlockRow& of, int entry) const {
    if (keep != nullptr) return keep[of.offset + entry * keep_stride] != 0 ? entry : -1;
    const std::int64_t index = indptr.present()
                                   ? indices[of.offset + entry]
                                   : indices.element(of.offset + entry * indices.stride);
    return index >= 0 && index < columns ? static_cast<int>(index) : -1;
  }

  // In a pattern with inner masks: the entry's, or null if its whole block is visible.
  [[nodiscard]] constexpr const std::uint8_t* inner_of(const BlockRow& of, int entry) const {
    if (indptr.present()) return inner + (of.offset + entry) * inner_strides.batch;
    const std::int64_t index =
        inner_indices.element(of.inner_offset + entry * inner_indices.stride);
    if (index < 0) return nullptr;
    return inner + (index < inner_count ? index : inner_count - 1) * inner_strides.batch;
  }

  // The real keys of a column, in a sequence of `keys`.
  [[nodiscard]] constexpr TokenRange keys_of(int column_idx, int keys) const {
    const int first = column_idx * block_keys;
    const int size =
        key_sizes.present() ? key_sizes.clamped(column_idx, 0, block_keys) : block_keys;
    if (first >= keys) return {first, 0};
    return {first, size < keys - first ? size : keys - first};
  }
};

}  // namespace foveal
