#include "cpu/block_keys.h"

#include <algorithm>
#include <cstddef>

#include "core/arithmetic.h"
#include "cpu/attention_tasks.h"

namespace foveal::cpu {
namespace {

constexpr int kAbsent = -1;
constexpr int kWordBits = VisibleKeys::kWordBits;

// Sorting a column takes about as long as passing over this many.
constexpr int kSortCost = 32;

// The blocks of this size that hold any of the tokens.
TokenRange blocks_over(TokenRange tokens, int size) {
  if (tokens.count <= 0) return {};
  const int first = tokens.first / size;
  return {first, (tokens.first + tokens.count - 1) / size + 1 - first};
}

}  // namespace

BlockKeys::BlockKeys(const AttentionProblem& problem)
    : problem_(problem), places_(static_cast<std::size_t>(problem.blocks.columns), kAbsent) {}

template <class Function>
void BlockKeys::for_each_block(Function function) const {
  const BlockPattern pattern = problem_.blocks;  // a copy, which no store in the loops can change
  const int first_column = window_columns_.first;
  const int end_column = first_column + window_columns_.count;
  for (int row = block_rows_.first; row < block_rows_.first + block_rows_.count; ++row) {
    const BlockRow list = pattern.row(batch_, row, head_);
    for (int entry = 0; entry < list.entries; ++entry) {
      const int column = pattern.column(list, entry);
      if (column < first_column || column >= end_column) continue;
      function(
          Block{row, column, list.offset + entry, pattern.keys_of(column, sequence_keys_).count});
    }
  }
}

KeyCounts BlockKeys::collect(const AttentionTask& task) {
  const auto first = static_cast<int>(task.first_row / task.group);
  const auto end = static_cast<int>((task.first_row + task.row_count - 1) / task.group + 1);
  batch_ = task.sequence_idx;
  head_ = task.first_head;
  sequence_keys_ = task.sequence.keys.count;
  queries_ = {first, std::max(std::min(end, task.sequence.live_queries) - first, 0)};
  block_rows_ = blocks_over(queries_, problem_.blocks.block_rows);
  window_columns_ =
      blocks_over(keys_in_window(problem_, task.sequence, queries_), problem_.blocks.block_keys);

  for (const int column : columns_) places_[column] = kAbsent;
  columns_.clear();
  KeyCounts counts;
  for_each_block([&](const Block& block) {
    counts.listed += block.key_count;
    if (places_[block.column] != kAbsent) return;
    places_[block.column] = 0;
    columns_.push_back(block.column);
    counts.distinct += block.key_count;
  });
  return counts;
}

void BlockKeys::give_to(AttentionTask& task) {
  sort_columns();
  tokens_.clear();
  for (const int column : columns_) {
    places_[column] = static_cast<int>(tokens_.size());
    const TokenRange keys = problem_.blocks.keys_of(column, sequence_keys_);
    for (int key = 0; key < keys.count; ++key) tokens_.push_back(keys.first + key);
  }
  task.keys = {0, static_cast<int>(tokens_.size())};
  task.key_tokens = tokens_.data();
  task.visible = {};
  if (block_rows_.count <= 1 && problem_.blocks.inner == nullptr) return;

  const std::int64_t plane_stride = task.keys.count + kMaxLanes;
  visible_.assign(static_cast<std::size_t>(ceil_div(queries_.count, kWordBits) * plane_stride), 0);
  for_each_block([&](const Block& block) { show(block, plane_stride); });
  task.visible = {visible_.data(), plane_stride};
}

void BlockKeys::sort_columns() {
  if (std::ranges::is_sorted(columns_)) return;
  if (std::ssize(columns_) * kSortCost < window_columns_.count) {
    std::ranges::sort(columns_);
    return;
  }
  columns_.clear();
  for (int at = 0; at < window_columns_.count; ++at) {
    const int column = window_columns_.first + at;
    if (places_[column] != kAbsent) columns_.push_back(column);
  }
}

// Sets the block's bits, which joins the inner masks of a repeated block.
void BlockKeys::show(const Block& block, std::int64_t plane_stride) {
  const BlockPattern& pattern = problem_.blocks;
  const int block_start = block.row * pattern.block_rows - queries_.first;
  const int end = std::min(block_start + pattern.block_rows, queries_.count);
  for (int query = std::max(block_start, 0); query < end;) {
    std::uint32_t* words =
        visible_.data() + query / kWordBits * plane_stride + places_[block.column];
    const int bit = query % kWordBits;
    if (pattern.inner == nullptr) {
      const int bit_count = std::min(end - query, kWordBits - bit);
      const std::uint32_t bits = ~0U >> (kWordBits - bit_count) << bit;
      for (int key = 0; key < block.key_count; ++key) words[key] |= bits;
      query += bit_count;
    } else {
      const std::uint8_t* inner =
          pattern.inner + pattern.inner_strides.offset(block.entry, query - block_start, 0);
      for (int key = 0; key < block.key_count; ++key) {
        words[key] |= std::uint32_t{inner[key * pattern.inner_strides.head] != 0} << bit;
      }
      ++query;
    }
  }
}

}  // namespace foveal::cpu
