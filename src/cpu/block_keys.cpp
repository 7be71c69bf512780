#include "cpu/block_keys.h"

#include <algorithm>
#include <array>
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

// Entries are sifted without a branch first, since no predictor can follow a random map.
template <class Function>
void BlockKeys::for_each_block(int row, Function function) const {
  constexpr int kBatch = 256;
  const BlockPattern pattern = problem_.blocks;  // copies, which no store in the loops can change
  const TokenRange window = window_columns_;
  const int keys = sequence_keys_;
  const BlockRow list = pattern.row(batch_, row, head_);
  std::array<int, kBatch> entries;
  std::array<int, kBatch> columns;
  for (int first = 0; first < list.entries; first += kBatch) {
    int count = 0;
    for (int entry = first; entry < std::min(first + kBatch, list.entries); ++entry) {
      const int column = pattern.column(list, entry);
      entries[count] = entry;
      columns[count] = column;
      count += static_cast<unsigned>(column - window.first) < static_cast<unsigned>(window.count);
    }
    for (int at = 0; at < count; ++at) {
      function(Block{columns[at], pattern.keys_of(columns[at], keys).count, entries[at]});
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
  const auto note = [&](const Block& block) {
    counts.listed += block.key_count;
    if (places_[block.column] != kAbsent) return;
    places_[block.column] = 0;
    columns_.push_back(block.column);
    counts.distinct += block.key_count;
  };
  for (int at = 0; at < block_rows_.count; ++at) for_each_block(block_rows_.first + at, note);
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

  plane_stride_ = task.keys.count + kMaxLanes;
  visible_.assign(static_cast<std::size_t>(ceil_div(queries_.count, kWordBits) * plane_stride_), 0);
  for (int at = 0; at < block_rows_.count; ++at) show_blocks(block_rows_.first + at);
  task.visible = {visible_.data(), plane_stride_};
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

// It only sets bits, which joins the inner masks of a repeated block.
void BlockKeys::show_blocks(int row) {
  const BlockPattern& pattern = problem_.blocks;
  const int row_start = row * pattern.block_rows - queries_.first;
  const int end = std::min(row_start + pattern.block_rows, queries_.count);
  const int* places = places_.data();
  for (int query = std::max(row_start, 0); query < end;) {
    std::uint32_t* plane = visible_.data() + query / kWordBits * plane_stride_;
    const int first_bit = query % kWordBits;
    const int bit_count = std::min(end - query, kWordBits - first_bit);
    const std::uint32_t bits = ~0U >> (kWordBits - bit_count) << first_bit;
    const auto show_whole = [=](const Block& block) {
      std::uint32_t* words = plane + places[block.column];
      for (int key = 0; key < block.key_count; ++key) words[key] |= bits;
    };
    if (pattern.inner == nullptr) {
      for_each_block(row, show_whole);
    } else {
      const Strides strides = pattern.inner_strides;
      const BlockRow list = pattern.row(batch_, row, head_);
      for_each_block(row, [=, &pattern](const Block& block) {
        const std::uint8_t* inner = pattern.inner_of(list, block.entry);
        if (inner == nullptr) return show_whole(block);
        inner += (query - row_start) * strides.token;
        std::uint32_t* words = plane + places[block.column];
        for (int bit = 0; bit < bit_count; ++bit) {
          for (int key = 0; key < block.key_count; ++key) {
            const bool shown = inner[strides.offset(0, bit, key)] != 0;
            words[key] |= std::uint32_t{shown} << (first_bit + bit);
          }
        }
      });
    }
    query += bit_count;
  }
}

}  // namespace foveal::cpu
