// The attention kernels move channels in groups. A call whose heads are no multiple of that runs on
// copies with channels of zeros, which change neither a score nor a gradient.
#pragma once

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/views.h"

namespace foveal {

// `Memory` is a back end's scratch:
//   Rows allocate(DType, const RowsShape&)
//   void copy(const Rows& source, const Rows& target, const RowsShape&, int target_width)
// The second fills the target's channels past the shape's width with zeros.
template <class Memory>
class HeadPadding {
 public:
  HeadPadding(Memory& memory, int step) : memory_(&memory), step_(step) {}

  // Each calls `attend` with a problem whose head sizes are multiples of the step.
  template <class Attend>
  void run(const AttentionProblem& problem, const Attend& attend) const {
    if (fits(problem)) return attend(problem);
    AttentionProblem wide = with_wide_inputs(problem);
    wide.outputs.out = room_for(problem.outputs.out, problem.out_shape());
    attend(wide);
    deliver(wide.outputs.out, problem.outputs.out, problem.out_shape());
  }

  template <class Attend>
  void run(const BackwardProblem& problem, const Attend& attend) const {
    const AttentionProblem& forward = problem.attention;
    if (fits(forward)) return attend(problem);
    BackwardProblem wide = problem;
    wide.attention = with_wide_inputs(forward);
    wide.attention.outputs.out = widened(forward.outputs.out, forward.out_shape());
    wide.d_out = widened(problem.d_out, forward.out_shape());
    wide.gradients = {room_for(problem.gradients.q, forward.q_shape()),
                      room_for(problem.gradients.k, forward.k_shape()),
                      room_for(problem.gradients.v, forward.v_shape())};
    attend(wide);
    deliver(wide.gradients.q, problem.gradients.q, forward.q_shape());
    deliver(wide.gradients.k, problem.gradients.k, forward.k_shape());
    deliver(wide.gradients.v, problem.gradients.v, forward.v_shape());
  }

 private:
  [[nodiscard]] int padded(int width) const { return ceil_div(width, step_) * step_; }

  [[nodiscard]] bool fits(const AttentionProblem& problem) const {
    return problem.head_dim % step_ == 0 && problem.value_dim % step_ == 0;
  }

  [[nodiscard]] bool needs_copy(const RowsShape& shape) const {
    return shape.width % step_ != 0 && shape.rows() > 0;
  }

  [[nodiscard]] Rows room_for(const Rows& rows, const RowsShape& shape) const {
    if (!needs_copy(shape)) return rows;
    return memory_->allocate(rows.dtype,
                             {shape.batch, shape.tokens, shape.heads, padded(shape.width)});
  }

  [[nodiscard]] Rows widened(const Rows& rows, const RowsShape& shape) const {
    const Rows wide = room_for(rows, shape);
    if (needs_copy(shape)) memory_->copy(rows, wide, shape, padded(shape.width));
    return wide;
  }

  void deliver(const Rows& wide, const Rows& target, const RowsShape& shape) const {
    if (needs_copy(shape)) memory_->copy(wide, target, shape, shape.width);
  }

  [[nodiscard]] AttentionProblem with_wide_inputs(const AttentionProblem& problem) const {
    AttentionProblem wide = problem;
    wide.head_dim = padded(problem.head_dim);
    wide.value_dim = padded(problem.value_dim);
    wide.q = widened(problem.q, problem.q_shape());
    wide.k = widened(problem.k, problem.k_shape());
    wide.v = widened(problem.v, problem.v_shape());
    return wide;
  }

  Memory* memory_;
  int step_;
};

}  // namespace foveal
