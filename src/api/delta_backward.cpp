#include "foveal/delta_backward.h"

#include <cstdint>
#include <optional>

#include "api/argument.h"
#include "api/delta_inputs.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "core/delta_backward_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr const char* kInputsShape = "that of the tensor whose gradient it is";

void add_outputs(Outputs& outputs, const DeltaRuleGradients& gradients) {
  outputs.add({{"d_q"}, gradients.d_q, kFloatTypes});
  outputs.add({{"d_k"}, gradients.d_k, kFloatTypes});
  outputs.add({{"d_v"}, gradients.d_v, kFloatTypes});
  outputs.add({{"d_g"}, gradients.d_g, kFloatTypes});
  outputs.add({{"d_beta"}, gradients.d_beta, kFloatTypes});
  if (const auto& d_state = gradients.d_initial_state) {
    outputs.add({{"d_initial_state"}, *d_state, kFloatTypes});
  }
  if (gradients.d_A_log) outputs.add({{"d_A_log"}, *gradients.d_A_log, kFloat32Only});
  if (gradients.d_dt_bias) outputs.add({{"d_dt_bias"}, *gradients.d_dt_bias, kFloat32Only});
}

// `name` is the gradient's: the input's, after "d_".
Argument input_of(const char* name, const Tensor& input) {
  return {{name + 2}, input, kFloatTypes};
}

void set_rows(DeltaBackwardProblem& problem, const DeltaRuleArgs& forward,
              const DeltaRuleGradients& gradients) {
  const auto rows = [&](const char* name, const Tensor& tensor, const Tensor& of) {
    const Argument gradient({name}, tensor, kFloatTypes);
    const Argument input = input_of(name, of);
    gradient.require_shape(input.shape().values, kInputsShape);
    gradient.require_dtype_of(input);
    const bool batched = !forward.cu_seqlens;
    return of.rank == forward.v.rank ? gradient.rows(batched) : gradient.rows_of_one(batched);
  };
  problem.d_q = rows("d_q", gradients.d_q, forward.q);
  problem.d_k = rows("d_k", gradients.d_k, forward.k);
  problem.d_v = rows("d_v", gradients.d_v, forward.v);
  problem.d_g = rows("d_g", gradients.d_g, forward.g);
  problem.d_beta = rows("d_beta", gradients.d_beta, forward.beta);
}

float* parameter_gradient(const char* name, const std::optional<Tensor>& tensor,
                          const std::optional<Tensor>& parameter) {
  if (!tensor) return nullptr;
  if (!parameter) fail(ErrorKind::value, name, " is given, but goes only with ", name + 2);
  const Argument gradient({name}, *tensor, kFloat32Only);
  gradient.require_shape(input_of(name, *parameter).shape().values, kInputsShape);
  if (gradient.empty()) return nullptr;
  std::int64_t stride = 1;
  for (int axis = gradient.rank() - 1; axis >= 0; stride *= tensor->shape[axis--]) {
    if (tensor->shape[axis] == 1 || tensor->strides[axis] == stride) continue;
    fail(ErrorKind::value, name, " has strides ", gradient.strides(), ", but must be contiguous");
  }
  return static_cast<float*>(tensor->data);
}

void set_states(DeltaBackwardProblem& problem, const DeltaRuleArgs& forward,
                const DeltaRuleGradients& gradients, const Outputs& outputs) {
  const auto pool = [&](const Argument& states) {
    const StatePool result = pool_of(states, problem.forward);
    require_state_for_each(states.name().text, result, problem.forward);
    return result;
  };
  if (const auto& state = forward.initial_state) {
    problem.forward.initial_state = pool(outputs.input({"initial_state"}, *state, kFloatTypes));
  }
  if (const auto& d_state = gradients.d_final_state) {
    problem.d_final_state = pool(outputs.input({"d_final_state"}, *d_state, kFloatTypes));
  }
  if (const auto& d_state = gradients.d_initial_state) {
    problem.d_initial_state = pool({{"d_initial_state"}, *d_state, kFloatTypes});
  }
}

void run(const DeltaRuleArgs& forward, const DeltaRuleGradients& gradients,
         const Context& context) {
  DeltaBackwardProblem problem;
  DeltaProblem& call = problem.forward;
  const DeltaInputs inputs(forward, call);
  require_no_slots(forward, "state pools and drafts have no backward pass");

  Outputs outputs(inputs.q);
  add_outputs(outputs, gradients);
  inputs.finish(outputs);
  set_rows(problem, forward, gradients);
  set_states(problem, forward, gradients, outputs);
  problem.d_a_log = parameter_gradient("d_A_log", gradients.d_A_log, forward.decay.A_log);
  problem.d_dt_bias = parameter_gradient("d_dt_bias", gradients.d_dt_bias, forward.decay.dt_bias);

  const Argument d_out = outputs.input({"d_out"}, gradients.d_out, kFloatTypes);
  d_out.require_shape(inputs.v.shape().values, "the same as v");
  d_out.require_dtype_of(inputs.q);
  problem.d_out = d_out.rows(!call.packed());

  const Backend backend = backend_for(inputs.q);
  if (forward.saved)
    set_saved(call, outputs.input({"saved"}, *forward.saved, kSavedTypes), backend);
  if (call.packed() && checks_index_values(backend)) {
    HostIndices("cu_seqlens", call.cu_seqlens, call.sequences + 1, backend, call.device, context)
        .require_offsets(call.tokens);
  }

  if (call.value_heads == 0) {
    if (inputs.q.empty()) return;
    fail(ErrorKind::value, "v has no heads (shape ", inputs.v.shape(),
         "), but must have at least q's ", call.heads);
  }
  if (backend == Backend::gpu) {
    gpu::delta_rule_backward(problem, context);
  } else {
    cpu::delta_rule_backward(problem);
  }
}

}  // namespace
}  // namespace api

void delta_rule_backward(const DeltaRuleArgs& forward, const DeltaRuleGradients& gradients,
                         const Context& context) {
  api::run(forward, gradients, context);
}

}  // namespace foveal
