#include "foveal/quantize.h"

#include <algorithm>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/fail.h"
#include "core/quantize_problem.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

RowScalars scale_of(const Argument& scale, const Argument& x, const QuantizeProblem& problem) {
  const RowsShape& shape = problem.shape;
  if (scale.rank() > x.rank()) {
    fail(ErrorKind::value, "scale has shape ", scale.shape(), ", but must broadcast to x's shape, ",
         x.shape());
  }
  const auto [batch, token, head, channel] = scale.broadcast_strides(
      {shape.batch, shape.tokens, shape.heads, shape.width}, "x's [B, L, H, D]");
  if (channel != 0 || (problem.finds_scale && token != 0)) {
    fail(ErrorKind::value, "scale has shape ", scale.shape(), ", but must be constant along x's ",
         problem.finds_scale ? "tokens and channels" : "channels",
         ": a scale for each head has shape [", shape.heads, ", 1]");
  }
  return {static_cast<float*>(scale.tensor().data), {batch, token, head}};
}

void run(const QuantizeArgs& args, const Context& context) {
  const Argument x({"x"}, args.x, kFloatTypes);
  const bool batched = x.rank() != 3;
  if (batched) x.require_rank(4, "[B, L, H, D], or else be packed as [T, H, D]");
  const Argument out({"out"}, args.out, kFloat8Types);
  out.require_shape(x.shape().values, "the same as x");
  const Argument scale({"scale"}, args.scale, kFloat32Only);

  QuantizeProblem problem{.device = args.x.device,
                          .shape = {batched ? x.count(0, "batch entries") : 1,
                                    x.count(-3, "tokens"), x.count(-2, "heads"), x.head_size()},
                          .x = x.rows(batched),
                          .out = out.rows(batched),
                          .finds_scale = args.find_scale};
  problem.scale = scale_of(scale, x, problem);

  Outputs outputs(x);
  outputs.add(out);
  if (args.find_scale) {
    outputs.add(scale);
  } else {
    outputs.check_input(scale);
  }
  outputs.check_input(x);

  const Backend backend = backend_for(x);
  if (x.empty()) {
    if (!args.find_scale || scale.empty()) return;
    // Scales are still to be written: they are those of sequences without tokens.
    problem.shape = {std::max(problem.shape.batch, 1), 0, std::max(problem.shape.heads, 1),
                     problem.shape.width};
  }
  if (backend == Backend::gpu) {
    gpu::quantize(problem, context);
  } else {
    cpu::quantize(problem);
  }
}

}  // namespace
}  // namespace api

void quantize(const QuantizeArgs& args, const Context& context) { api::run(args, context); }

}  // namespace foveal
