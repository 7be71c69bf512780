#pragma once

#include <cstdint>
#include <vector>

#include "core/attention_problem.h"
#include "cpu/kernels.h"

namespace foveal::cpu {

struct KeyCounts {
  int distinct = 0;
  std::int64_t listed = 0;  // a key counts once for each block that holds it
};

// Turns the blocks of a task's queries into an ascending list of keys. Its time follows the entries
// that it reads, and its memory the number of keys.
class BlockKeys {
 public:
  explicit BlockKeys(const AttentionProblem& problem);

  // Finds the columns that the task's live queries select inside their windows.
  KeyCounts collect(const AttentionTask& task);

  // Points the task at those columns' keys, and at a mask unless every query selects all of them.
  // Both last until the next call.
  void give_to(AttentionTask& task);

 private:
  struct Block {
    int column;
    int key_count;
    int entry;  // in its row
  };

  template <class Function>
  void for_each_block(int row, Function function) const;

  void sort_columns();
  void show_blocks(int row);

  const AttentionProblem& problem_;
  int batch_ = 0;
  int head_ = 0;
  int sequence_keys_ = 0;
  TokenRange queries_{};
  TokenRange block_rows_{};
  TokenRange window_columns_{};

  std::vector<int> columns_;
  std::vector<int> places_;  // for every column: where its keys start in the list
  std::vector<int> tokens_;
  std::vector<std::uint32_t> visible_;
  std::int64_t plane_stride_ = 0;
};

}  // namespace foveal::cpu
