// The seam between planning, which is compiled once, and simd/, which is compiled for each
// instruction set. Only plain data crosses it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/attention_problem.h"
#include "core/delta_problem.h"
#include "core/merge_problem.h"

namespace foveal::cpu {

// A task takes 1, 2 or 4 times the least number of rows, which holds whole panels at any width.
inline constexpr int kMinTaskRows = 48;
inline constexpr int kMaxTaskRows = 4 * kMinTaskRows;

// Some rows of one sequence against some keys of one KV head. The query heads that share the KV
// head are interleaved: row r is query r / group and the group's head r % group.
struct AttentionTask {
  Sequence sequence;
  int kv_head;
  std::int64_t first_row;
  int row_count;
  TokenRange keys;         // counted from the sequence's first key
  SoftmaxOutputs outputs;  // at the sequence's first query
  FloatVector sinks;
};

// A delta-rule task starts at a multiple of this many rows: whole panels at any width.
inline constexpr int kDeltaRowStep = 32;

struct DeltaSequence {
  int batch;
  TokenRange tokens;
  SequenceSlots slots;
  std::int64_t first_chunk;  // its first entry in chunk_states
  const int* step_slots;     // null if it saves no steps
};

// Some rows (value channels) of one head's state, over a whole sequence.
struct DeltaTask {
  DeltaSequence sequence;
  int head;
  int key_head;
  int first_row;
  int row_count;
};

struct Kernels {
  const char* instruction_set;

  // `attend` needs this much memory of its own, which must be initialised, to anything.
  std::size_t workspace_bytes;
  void (*attend)(const AttentionProblem& problem, const AttentionTask& task, void* workspace);

  // Rows are numbered in [batch, token, head] order.
  void (*merge_rows)(const MergeProblem& problem, const StateStack* stacks, std::size_t stack_count,
                     std::int64_t first_row, std::int64_t end_row);

  std::size_t delta_workspace_bytes;
  void (*delta_rule)(const DeltaProblem& problem, const DeltaTask& task, void* workspace);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

// The widest that this processor runs, unless FOVEAL_CPU_ISA names another.
const Kernels& chosen_kernels();

}  // namespace foveal::cpu
