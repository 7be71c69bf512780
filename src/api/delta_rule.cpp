#include "foveal/delta_rule.h"

#include <optional>

#include "api/argument.h"
#include "api/delta_indices.h"
#include "api/delta_inputs.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/delta_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

// The order matters: initial_state must be apart from the outputs that are added before it is first
// checked, and may be the very same view as those added after.
void set_states(DeltaProblem& problem, const DeltaRuleArgs& args, Outputs& outputs) {
  const auto add = [&](const char* name, const std::optional<Tensor>& states) {
    return states ? pool_of(outputs.add({{name}, *states, kFloatTypes}), problem) : StatePool{};
  };
  std::optional<Argument> initial;
  problem.chunk_states = add("chunk_states", args.chunk_states);
  if (args.accepted_tokens) problem.final_state = add("final_state", args.final_state);
  if (args.initial_state) {
    initial = outputs.input({"initial_state"}, *args.initial_state, kFloatTypes);
    problem.initial_state = pool_of(*initial, problem);
  }
  if (!args.accepted_tokens) problem.final_state = add("final_state", args.final_state);
  problem.step_states = add("step_states", args.step_states);
  problem.wants_chunk_states = args.chunk_states.has_value();
  problem.wants_step_states = args.step_states.has_value();
  if (initial) outputs.check_replaceable_input(*initial, false);
}

void check_combination(const DeltaRuleArgs& args) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) fail(ErrorKind::value, message);
  };
  require(!args.state_slots || args.initial_state || args.final_state,
          "state_slots is given, but there is no state for it to index: pass a pool");
  require(!args.step_states || args.step_slots, "step_states is given, but needs step_slots");
  require(!args.step_slots || args.step_states || args.accepted_tokens,
          "step_slots is given, but needs step_states or accepted_tokens");
  require(!args.accepted_tokens || (args.step_slots && args.initial_state),
          "accepted_tokens is given, but needs step_slots and initial_state");
  require(!args.accepted_tokens || !args.state_slots,
          "accepted_tokens and state_slots both choose the initial state: pass only one");
}

void set_slots(DeltaProblem& problem, const DeltaRuleArgs& args, const Outputs& outputs) {
  const auto per_sequence = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return IndexVector{};
    const Argument indices = outputs.input({name}, *tensor, kIndexTypes);
    indices.require_shape({problem.sequences}, "one number for each sequence");
    return indices.index_vector();
  };
  problem.state_slots = per_sequence("state_slots", args.state_slots);
  problem.accepted_tokens = per_sequence("accepted_tokens", args.accepted_tokens);
  if (!args.step_slots) return;

  const Argument slots = outputs.input({"step_slots"}, *args.step_slots, kIndexTypes);
  slots.require_rank(2, "[N, steps]");
  problem.steps = slots.count(1, "steps");
  slots.require_shape({problem.sequences, problem.steps}, "one row for each sequence");
  problem.step_slots = slots.index_vector();
  problem.step_slots.stride = 1;
  problem.step_slots_sequence_stride = slots.tensor().strides[0];
  problem.step_slots_step_stride = slots.tensor().strides[1];
}

void check_state_counts(const DeltaProblem& problem, const DeltaRuleArgs& args) {
  const auto require_one_each = [&](const char* name, const StatePool& states) {
    require_state_for_each(name, states, problem, ", unless state_slots is given");
  };
  if (!args.state_slots) {
    if (args.initial_state && !args.accepted_tokens) {
      require_one_each("initial_state", problem.initial_state);
    }
    if (args.final_state) require_one_each("final_state", problem.final_state);
  } else if (args.initial_state && args.final_state &&
             problem.initial_state.slots != problem.final_state.slots) {
    fail(ErrorKind::value, "final_state has ", problem.final_state.slots,
         " slots, but must have initial_state's ", problem.initial_state.slots,
         ", since state_slots indexes both");
  }
}

const Argument& add_saved(const DeltaRuleArgs& args, const Tensor& saved, Outputs& outputs) {
  require_no_slots(args, "a call with it has no backward pass, and so takes no saved");
  if (args.out.dtype != args.q.dtype) {
    fail(ErrorKind::type, "out has dtype ", name_of(args.out.dtype),
         ", but with saved must have q's dtype, ", name_of(args.q.dtype));
  }
  return outputs.add({{"saved"}, saved, kSavedTypes});
}

void run(const DeltaRuleArgs& args, const Context& context) {
  DeltaProblem problem;
  const DeltaInputs inputs(args, problem);
  const Argument out({"out"}, args.out, kFloatTypes);
  check_combination(args);

  out.require_shape(inputs.v.shape().values, "the same as v");
  problem.out = out.rows(!args.cu_seqlens);
  Outputs outputs(inputs.q);
  outputs.add(out);
  const Argument* saved = args.saved ? &add_saved(args, *args.saved, outputs) : nullptr;
  set_states(problem, args, outputs);
  inputs.finish(outputs);
  set_slots(problem, args, outputs);
  check_state_counts(problem, args);

  const Backend backend = backend_for(inputs.q);
  if (saved != nullptr) set_saved(problem, *saved, backend);
  check_delta_indices(problem, args, backend, context);

  if (problem.value_heads == 0 || (out.empty() && !problem.final_state.present())) return;
  if (backend == Backend::gpu) {
    gpu::delta_rule(problem, context);
  } else {
    cpu::delta_rule(problem);
  }
}

}  // namespace
}  // namespace api

void delta_rule(const DeltaRuleArgs& args, const Context& context) { api::run(args, context); }

}  // namespace foveal
