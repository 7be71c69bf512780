#include "foveal/attention.h"

#include "api/attention_call.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/attention_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

void run(const AttentionArgs& args, const RowStatistics* statistics, const Context& context) {
  AttentionProblem problem;
  const AttentionCall call(args, problem);
  Outputs outputs(call.q);
  problem.outputs =
      outputs.add_softmax(call.out_shape(), &args.out, pointer_to(args.lse), statistics);
  const Backend backend = call.finish(outputs, context);
  problem.batch_invariant = args.batch_invariant;
  if (args.batch_invariant && args.block_mask) {
    fail(ErrorKind::not_implemented, "batch_invariant is true, but must be false with a BlockMask");
  }
  if (args.batch_invariant && problem.dropout.present()) {
    fail(ErrorKind::value, "batch_invariant is true, but must be false with dropout, which depends",
         " on a sequence's place in the batch");
  }

  if (call.q.empty()) return;
  if (backend == Backend::gpu) {
    gpu::attention(problem, context);
  } else {
    cpu::attention_at_any_head_size(problem);
  }
}

}  // namespace
}  // namespace api

void attention(const AttentionArgs& args, const Context& context) {
  api::run(args, nullptr, context);
}

void attention_state(const AttentionArgs& args, const RowStatistics& statistics,
                     const Context& context) {
  if (args.sinks) {
    fail(ErrorKind::value,
         "sinks is given, but attention_state takes none: pass them to the last merge");
  }
  api::run(args, &statistics, context);
}

}  // namespace foveal
