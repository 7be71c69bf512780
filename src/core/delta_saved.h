// What the chunked GPU kernels keep from the delta rule's forward pass for its backward pass.
//
// There is a record for each 64 tokens of a sequence and each value head. It holds the state before
// those tokens, and then their updates, in bf16. kernels/delta/chunked/records.h has the order.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"

namespace foveal {

// Whether the chunked kernels take these types and sizes.
constexpr bool is_chunkable(const DeltaProblem& problem) {
  return problem.q.dtype != DType::float32 && !problem.beta_per_channel &&
         problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0;
}

// A sequence's first record. A packed batch leaves gaps, so that no sum over sequences is needed.
constexpr std::int64_t first_record(const DeltaProblem& problem, int sequence, int first_token) {
  return problem.packed() ? first_token / kDeltaChunkTokens + std::int64_t{sequence}
                          : std::int64_t{sequence} * ceil_div(problem.tokens, kDeltaChunkTokens);
}

// For each value head.
constexpr std::int64_t record_count(const DeltaProblem& problem) {
  return first_record(problem, problem.sequences, problem.tokens);
}

// Both sides of a state are padded to a multiple of 16.
constexpr int padded_side(int size) { return ceil_div(size, 16) * 16; }

// In elements. It is 0 for calls whose backward pass goes token by token.
constexpr std::int64_t saved_size(const DeltaProblem& problem) {
  if (!is_chunkable(problem)) return 0;
  return record_count(problem) * problem.value_heads * padded_side(problem.value_dim) *
         (padded_side(problem.key_dim) + kDeltaChunkTokens);
}

}  // namespace foveal
