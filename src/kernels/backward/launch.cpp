#include "kernels/backward/launch.h"

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/backward/aligned.h"
#include "kernels/backward/hopper/launch.h"
#include "kernels/backward/portable/launch.h"
#include "kernels/backward/row_terms.h"
#include "kernels/target.h"

namespace foveal::gpu::backward {

void run_passes(const BackwardProblem& problem, const RowTerms& terms, const Target& target,
                const Context& context) {
  if (target.hopper && hopper::suits(problem)) {
    hopper::launch(problem, terms, target.multiprocessors, context);
  } else {
    portable::launch(problem, terms, target, context);
  }
}

void launch(const BackwardProblem& problem, const Target& target, const Context& context) {
  const AttentionProblem& attention = problem.attention;
  const ResultGradients results(problem.gradients, attention, context);
  BackwardProblem aligned = problem;
  aligned.gradients = results.rows();

  const bool has_pairs =
      attention.batch > 0 && attention.q_shape().rows() > 0 && attention.k_shape().rows() > 0;
  // Without keys, out and d_out still give the sinks their gradient.
  if (attention.q_shape().rows() > 0) align_inputs(aligned.attention, aligned.d_out, context);
  const RowTerms terms = find_row_terms(aligned, context);
  if (has_pairs) run_passes(aligned, terms, target, context);
  results.deliver(context);
}

}  // namespace foveal::gpu::backward
