// The delta rule's backward pass token by token, as both back ends do it.
//
// Two scans run along each sequence: the state S forwards, and its gradient E backwards. Neither
// needs the other, and the rows of a state never mix. They leave a token's residual and d_u, and
// a checkpoint wherever one chunk of a sequence ends and another starts. Given those, each element
// of S and E evolves alone, so the chunks find their d_q, d_k and d_g side by side.
#pragma once

#include <cstdint>

#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"

namespace foveal {

// Of the inputs, which are a single batch entry when packed.
constexpr RowsShape value_rows(const DeltaProblem& problem) {
  return {problem.packed() ? 1 : problem.sequences, problem.tokens, problem.value_heads,
          problem.value_dim};
}

// The numbers in a row of g, and in a row of beta.
constexpr int gate_width(const DeltaProblem& problem) {
  return problem.gate.per_channel ? problem.key_dim : 1;
}
constexpr int beta_width(const DeltaProblem& problem) {
  return problem.beta_per_channel ? problem.value_dim : 1;
}

// The one after a sequence's first chunk. Checkpoints lie a chunk apart or more, even those of two
// sequences, so their places among all tokens tell them apart.
constexpr std::int64_t first_checkpoint(const DeltaProblem& problem, int sequence) {
  return (std::int64_t{problem.batch_of(sequence)} * problem.tokens +
          problem.tokens_of(sequence).first) /
         kDeltaChunkTokens;
}

// All in fp32.
struct DeltaScans {
  StatePool states{};
  StatePool d_states{};
  Rows residuals{};  // v - S' k
  Rows d_updates{};
};

// `allocate(count)` returns room for that many floats.
template <class Allocate>
DeltaScans allocate_scans(const DeltaProblem& problem, const Allocate& allocate) {
  const RowsShape shape = value_rows(problem);
  const auto checkpoints = [&] {
    const std::int64_t slots = std::int64_t{shape.batch} * shape.tokens / kDeltaChunkTokens;
    const std::int64_t head = std::int64_t{problem.value_dim} * problem.key_dim;
    return StatePool{.data = allocate(slots * shape.heads * head),
                     .slots = static_cast<int>(slots),
                     .slot_stride = shape.heads * head,
                     .head_stride = head,
                     .value_stride = problem.key_dim,
                     .key_stride = 1};
  };
  const auto rows = [&] {
    return Rows{allocate(shape.rows() * shape.width), DType::float32, shape.contiguous_strides()};
  };
  return {checkpoints(), checkpoints(), rows(), rows()};
}

}  // namespace foveal
