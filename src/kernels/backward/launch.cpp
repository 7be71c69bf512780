#include "kernels/backward/launch.h"

#include <cstdint>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/backward/row_terms.h"
#include "kernels/common/aligned_gradients.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"

namespace foveal::gpu::backward {

void launch(const BackwardProblem& problem, const Call& call) {
  const Context& context = call.context;
  const trace::RouteScope scope("backward");
  // Before the pre-pass writes anything.
  const BackwardPasses sizes{problem, {}};
  const Route<BackwardPasses>& route = choose(call.routes.backward, sizes, call.target);
  route.require_options(sizes);

  const AttentionProblem& attention = problem.attention;
  const ResultGradients results(problem.gradients, attention, context);
  BackwardProblem aligned = problem;
  aligned.gradients = results.rows();

  const bool has_pairs =
      attention.batch > 0 && attention.q_shape().rows() > 0 && attention.k_shape().rows() > 0;
  // Without keys, out and d_out still give the sinks their gradient.
  const std::int64_t head_rows = std::int64_t{attention.q_shape().batch} * attention.q_tokens;
  if (attention.q_shape().rows() > 0) {
    const auto for_each_row = [&] {
      return RowScalars{scratch<float>(context, head_rows * attention.heads),
                        {.batch = attention.q_tokens, .token = 1, .head = head_rows}};
    };
    if (problem.d_sinks != nullptr) aligned.sink_shares = for_each_row();
    if (attention.q.dtype == DType::float16 && problem.d_out.dtype != DType::float16) {
      aligned.lifts = for_each_row();
    }
    align_inputs(aligned.attention, aligned.d_out, context, aligned.lifts);
  }
  AttentionProblem audited = attention;
  // Queries without heads come as no queries, whatever their offsets say.
  if (audited.q_tokens == 0) audited.cu_seqlens_q = audited.q_lens = {};
  const RowTerms terms = find_row_terms(aligned, audit::sequences_of(audited, call.log), context);
  if (has_pairs) route.run({aligned, terms}, call);
  if (!has_pairs && problem.d_mask.data != nullptr) sm80::clear_mask_gradient(problem, call);
  if (problem.d_sinks != nullptr) {
    add_lines(aligned.sink_shares.data, attention.heads, head_rows, problem.d_sinks, context);
  }
  results.deliver(context);
  if (attention.blocks.present())
    audit::launch(audited, {call.log, audit::Start::late, call.target.num_sms, context.stream});
}

}  // namespace foveal::gpu::backward
