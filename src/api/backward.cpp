#include "foveal/backward.h"

#include <cstdint>
#include <optional>
#include <span>

#include "api/argument.h"
#include "api/attention_call.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "api/video_call.h"
#include "core/backward_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

using Shape = std::span<const std::int64_t>;

Rows add_gradient(Outputs& outputs, const Argument& gradient, const Argument& input,
                  const Argument& typed_like) {
  gradient.require_shape(input.shape().values, "that of the tensor whose gradient it is");
  gradient.require_dtype_of(typed_like);
  const Rows rows = gradient.rows(gradient.rank() == 4);
  outputs.add(gradient);
  return rows;
}

// The three must have the type of `typed_like`.
template <class Call, class Gradients>
InputGradients add_gradients(Outputs& outputs, const Call& call, const Gradients& gradients,
                             const Argument& typed_like) {
  return {add_gradient(outputs, {{"d_q"}, gradients.d_q, kFloatTypes}, call.q, typed_like),
          add_gradient(outputs, {{"d_k"}, gradients.d_k, kFloatTypes}, call.k, typed_like),
          add_gradient(outputs, {{"d_v"}, gradients.d_v, kFloatTypes}, call.v, typed_like)};
}

float* add_sinks_gradient(Outputs& outputs, const Tensor& tensor, int heads) {
  const Argument d_sinks({"d_sinks"}, tensor, kFloat32Only);
  d_sinks.require_shape({heads}, "one number for each query head");
  if (heads > 1 && d_sinks.stride(0) != 1) {
    fail(ErrorKind::value, "d_sinks has strides ", d_sinks.strides(),
         ", but must be contiguous (stride 1)");
  }
  outputs.add(d_sinks);
  return heads > 0 ? static_cast<float*>(tensor.data) : nullptr;
}

MaskGradient add_mask_gradient(Outputs& outputs, const Tensor& tensor,
                               const AttentionArgs& forward) {
  if (!forward.mask || forward.mask->dtype == DType::boolean) {
    fail(ErrorKind::value, "d_mask is given, but goes only with an additive mask");
  }
  const Argument mask({"mask"}, *forward.mask, kFloatTypes);
  mask.require_rank(4, "[B, H, Lq, Lk], with 1 for an axis that broadcasts");
  const Argument d_mask({"d_mask"}, tensor, kFloatTypes);
  d_mask.require_shape(mask.shape().values, "the same as mask");
  outputs.add(d_mask);
  if (d_mask.empty()) return {};
  return {
      .data = tensor.data,
      .dtype = tensor.dtype,
      .strides = {.batch = d_mask.stride(0), .token = d_mask.stride(2), .head = d_mask.stride(1)},
      .key_stride = d_mask.stride(3)};
}

RowScalars read_scalars(const char* name, const Tensor& tensor, Shape out_shape,
                        const Outputs& outputs) {
  const Argument scalars = outputs.input({name}, tensor, kFloat32Only);
  scalars.require_shape(out_shape.first(out_shape.size() - 1),
                        "one number for each query and head");
  return scalars.row_scalars(out_shape.size() == 4);
}

// Gives `problem` the forward call's out and LSE, and returns d_out.
template <class Args>
Rows read_results(AttentionProblem& problem, const Args& forward, const Tensor& gradient,
                  Shape out_shape, const Outputs& outputs) {
  if (!forward.lse) {
    fail(ErrorKind::value, "lse is absent, but a backward pass needs the forward call's");
  }
  const Argument out = outputs.input({"out"}, forward.out, kFloatTypes);
  out.require_shape(out_shape, "one value vector for each query and head");
  const Argument d_out = outputs.input({"d_out"}, gradient, kFloatTypes);
  d_out.require_shape(out_shape, "the same as out");
  d_out.require_dtype_of(out);
  problem.outputs = {.out = out.rows(out.rank() == 4),
                     .lse = read_scalars("lse", *forward.lse, out_shape, outputs)};
  return d_out.rows(out.rank() == 4);
}

// Without heads there are no queries either. Saying so spares the back ends an empty group.
void drop_headless_queries(AttentionProblem& problem) {
  if (problem.heads > 0) return;
  problem.heads = problem.kv_heads;
  problem.q_tokens = 0;
  problem.options.sinks = {};
  problem.mask = {};
  problem.blocks = {};
}

void run(const AttentionArgs& forward, const AttentionGradients& gradients,
         const Context& context) {
  BackwardProblem problem{.deterministic = gradients.deterministic};
  AttentionProblem& attention = problem.attention;
  const AttentionCall call(forward, attention);
  if (is_float8(forward.q.dtype)) {
    fail(ErrorKind::not_implemented, "q has dtype ", name_of(forward.q.dtype),
         ", but FP8 has no backward pass: q, k and v must be bfloat16, float16 or float32");
  }

  Outputs outputs(call.q);
  const Argument d_q({"d_q"}, gradients.d_q, kFloatTypes);
  if (gradients.d_q.dtype != DType::float32 && gradients.d_q.dtype != forward.q.dtype) {
    fail(ErrorKind::type, "d_q has dtype ", name_of(gradients.d_q.dtype),
         ", but must be float32 or have q's dtype, ", name_of(forward.q.dtype));
  }
  problem.gradients = add_gradients(outputs, call, gradients, d_q);
  if (gradients.d_sinks) {
    if (!forward.sinks) fail(ErrorKind::value, "d_sinks is given, but goes only with sinks");
    problem.d_sinks = add_sinks_gradient(outputs, *gradients.d_sinks, attention.heads);
  }
  if (gradients.d_mask) problem.d_mask = add_mask_gradient(outputs, *gradients.d_mask, forward);
  problem.d_out = read_results(attention, forward, gradients.d_out, call.out_shape(), outputs);
  if (gradients.d_lse) {
    problem.d_lse = read_scalars("d_lse", *gradients.d_lse, call.out_shape(), outputs);
  }
  if (const auto& statistics = gradients.statistics) {
    SoftmaxOutputs& results = attention.outputs;
    results.row_max = read_scalars("row_max", statistics->row_max, call.out_shape(), outputs);
    results.row_sum = read_scalars("row_sum", statistics->row_sum, call.out_shape(), outputs);
  }
  const Backend backend = call.finish(outputs, context);

  if (problem.d_mask.data != nullptr) {
    if (attention.heads == 0)
      fail(ErrorKind::not_implemented, "d_mask is given, but q has no heads");
  } else if (call.q.empty() && call.k.empty() && problem.d_sinks == nullptr) {
    return;
  }
  drop_headless_queries(attention);
  if (backend == Backend::gpu) {
    gpu::attention_backward(problem, context);
  } else {
    cpu::attention_backward_at_any_head_size(problem);
  }
}

void run(const VideoSparseAttentionArgs& forward, const VideoGradients& gradients,
         const Context& context) {
  VideoBackwardProblem problem{.deterministic = gradients.deterministic};
  AttentionProblem& attention = problem.video.attention;
  const VideoCall call(forward, problem.video);
  if (!forward.blocks || forward.topk || forward.selected) {
    fail(ErrorKind::value,
         !forward.blocks ? "blocks is absent"
         : forward.topk  ? "topk is given"
                         : "selected is given",
         ", but a backward pass takes the forward call's choice as blocks, and makes none");
  }

  Outputs outputs(call.q);
  problem.gradients = add_gradients(outputs, call, gradients, call.q);
  if (gradients.d_gate) {
    if (!forward.gate) fail(ErrorKind::value, "d_gate is given, but goes only with gate");
    const Argument d_gate({"d_gate"}, *gradients.d_gate, kFloatTypes);
    d_gate.require_shape(call.q.shape().values, "the same as out, even if the gate broadcasts");
    problem.d_gate = add_gradient(outputs, d_gate, call.q, call.q);
  }
  problem.d_out = read_results(attention, forward, gradients.d_out, call.q.shape().values, outputs);
  if (forward.fine) {
    const Argument fine = call.fine(*forward.fine);
    outputs.check_input(fine);
    problem.video.fine = fine.rows(true);
  }
  const Backend backend = call.finish(outputs, std::nullopt, context);

  if (call.k.empty()) return;
  if (call.q.empty()) {
    fail(ErrorKind::value, "q has no heads (shape ", call.q.shape(),
         "), but must have at least k's ", attention.kv_heads);
  }
  if (backend == Backend::gpu) {
    gpu::video_sparse_attention_backward(problem, context);
  } else {
    cpu::video_sparse_attention_backward(problem);
  }
}

}  // namespace
}  // namespace api

void attention_backward(const AttentionArgs& forward, const AttentionGradients& gradients,
                        const Context& context) {
  api::run(forward, gradients, context);
}

void video_sparse_attention_backward(const VideoSparseAttentionArgs& forward,
                                     const VideoGradients& gradients, const Context& context) {
  api::run(forward, gradients, context);
}

}  // namespace foveal
