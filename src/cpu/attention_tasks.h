// What the planners of dense, block-sparse, video and paged attention share.
#pragma once

#include <cstdint>
#include <span>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "cpu/kernels.h"

namespace foveal::cpu {

// Reading a key and its value takes about as long as using them for this many rows.
inline constexpr int kKeyReadRows = 8;

// Larger tasks share more work; smaller ones end together. Aim for this many.
inline constexpr int kTasksPerThread = 6;

struct PlacedSequence {
  Sequence sequence;
  int sequence_idx = 0;  // for its scales and slopes
  Paging paging{};
};

// Each row against all the keys of its sequence, under the window and the element mask.
void attend_sequences(const AttentionProblem& problem, std::span<const PlacedSequence> sequences);

// Cuts rows into the fewest tasks, of about one size.
inline int even_task_rows(std::int64_t rows) {
  const auto tasks = ceil_div<std::int64_t>(rows, kMaxTaskRows);
  return round_up(static_cast<int>(ceil_div(rows, tasks)), kMinTaskRows);
}

inline Rows moved_to(Rows rows, int batch, int token) {
  rows.data =
      static_cast<char*>(rows.data) + rows.strides.offset(batch, token, 0) * size_of(rows.dtype);
  return rows;
}

inline SoftmaxOutputs moved_to(SoftmaxOutputs outputs, int batch, int token) {
  outputs.out = moved_to(outputs.out, batch, token);
  for (RowScalars* scalars : {&outputs.lse, &outputs.row_max, &outputs.row_sum}) {
    if (scalars->data != nullptr) scalars->data += scalars->strides.offset(batch, token, 0);
  }
  return outputs;
}

}  // namespace foveal::cpu
