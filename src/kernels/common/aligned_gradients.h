// Gives the backward kernels rows that a tensor map can describe, whatever the caller's are.
#pragma once

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/round_rows.h"
#include "kernels/common/scratch.h"

namespace foveal::gpu {

// It also gives d_out the inputs' type; see `rounded_to` for `lifts`.
inline void align_inputs(AttentionProblem& problem, Rows& d_out, const Context& context,
                         const RowScalars& lifts = {}) {
  const RowsShape out_shape = problem.out_shape();
  problem.q = mappable(problem.q, problem.q_shape(), context);
  if (problem.k_shape().rows() > 0) {
    problem.k = mappable(problem.k, problem.k_shape(), context);
    problem.v = mappable(problem.v, problem.v_shape(), context);
  }
  problem.outputs.out = mappable(problem.outputs.out, out_shape, context);
  d_out =
      rounded_to(problem.q.dtype, mappable(d_out, out_shape, context), out_shape, lifts, context);
}

// Where kernels write a result: in place, or in scratch until it is delivered.
class ResultRows {
 public:
  ResultRows(const Rows& target, const RowsShape& shape, const Context& context)
      : target_(target),
        shape_(shape),
        rows_(target.data == nullptr || shape.rows() == 0 || is_mappable(target, shape)
                  ? Rows{target.data, target.dtype, used_strides(target.strides, shape)}
                  : scratch_rows(context, target.dtype, shape)) {}

  [[nodiscard]] const Rows& rows() const { return rows_; }

  void deliver(const Context& context) const {
    if (rows_.data != target_.data) copy_rows(rows_, target_, shape_, context);
  }

 private:
  Rows target_;
  RowsShape shape_;
  Rows rows_;
};

class ResultGradients {
 public:
  ResultGradients(const InputGradients& targets, const AttentionProblem& problem,
                  const Context& context)
      : q_(targets.q, problem.q_shape(), context),
        k_(targets.k, problem.k_shape(), context),
        v_(targets.v, problem.v_shape(), context) {}

  [[nodiscard]] InputGradients rows() const { return {q_.rows(), k_.rows(), v_.rows()}; }

  void deliver(const Context& context) const {
    q_.deliver(context);
    k_.deliver(context);
    v_.deliver(context);
  }

 private:
  ResultRows q_;
  ResultRows k_;
  ResultRows v_;
};

}  // namespace foveal::gpu
