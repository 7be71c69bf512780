// What the host hands to the chunked delta-rule kernels.
#pragma once

#include <cstdint>

#include "arch/runtime.h"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/plan.h"
#include "kernels/delta/chunked/records.h"

namespace foveal::gpu::delta::chunked {

inline constexpr int kBlockValues = 128;  // rows of the state; a wider head takes several blocks
inline constexpr int kHalfValues = kBlockValues / 2;

// The backward pass divides by beta, so training keeps it this far from 0.
inline constexpr float kLeastBeta = 0x1p-30F;

// See plan.h. A batch that is not cut has only the first.
enum class Pass : std::uint8_t { opening, closing };

constexpr RowsShape shape_of(const DeltaProblem& problem, int heads, int width) {
  return {problem.packed() ? 1 : problem.sequences, problem.tokens, heads, width};
}

struct Params {
  // Its rows are aligned to 16 bytes. In reverse, v is the output's gradient, `out` receives v's in
  // bf16, and the initial and final states are the gradients of the final and initial ones.
  DeltaProblem problem{};
  bool reverse = false;
  Saved saved{};  // in reverse only the states: the gradient after each record's tokens
  TokenFactors* token_factors = nullptr;  // in reverse: [record, value head, token]

  Pass pass = Pass::opening;
  Plan plan{};
  // A slice's map goes to the next slice's slot: Z to `starts`, and F here with its remainder.
  WideSquares starts{};
  Squares transitions[2]{};

  [[nodiscard]] constexpr bool saves() const {
    return saved.states.present() || problem.chunk_states.present();
  }
};

constexpr int value_blocks(const DeltaProblem& problem) {
  return ceil_div(problem.value_dim, kBlockValues);
}

constexpr arch::LaunchShape launch_shape(const Params& params, int threads, int shared_bytes) {
  const bool closing = params.pass == Pass::closing;
  const Plan& plan = params.plan;
  return {.blocks = (closing ? plan.closing_tasks : plan.opening_tasks) * plan.work.task_blocks,
          .threads = threads,
          .shared_bytes = shared_bytes,
          .overlap_previous = closing || plan.tasks != nullptr};
}

namespace sm80 {
// Defined in kernel.cuh, and compiled in a file for each instance.
template <bool PerChannel, bool Reverse>
void launch_pass(const Params& params, void* stream);
}  // namespace sm80

// Fills the lists of a ragged batch's plan.
void launch_plan(const Params& params, void* stream);

// Turns each Z in `starts` into the true state.
void launch_compose(const Params& params, const Target& target, void* stream);

}  // namespace foveal::gpu::delta::chunked
