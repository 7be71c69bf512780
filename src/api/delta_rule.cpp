#include "foveal/delta_rule.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>

#include "api/argument.h"
#include "api/delta_indices.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/delta_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

int head_size_of(const Argument& rows) {
  const int size = rows.count(-1, "channels");
  if (size < 1 || size > kMaxDeltaHeadSize) {
    fail(ErrorKind::value, rows.name(), " has head size ", size, " (shape ", rows.shape(),
         "), but it must be from 1 to ", kMaxDeltaHeadSize);
  }
  return size;
}

void set_inputs(DeltaProblem& problem, const Argument& q, const Argument& k, const Argument& v,
                bool batched) {
  q.require_rank(batched ? 4 : 3, batched ? "[B, T, H, K], or pass cu_seqlens to pack it"
                                          : "[T, H, K], since cu_seqlens is given");
  k.require_shape(q.shape().values, "the same as q");
  v.require_rank(q.rank(), "the same as q");
  k.require_dtype_of(q);
  v.require_dtype_of(q);

  problem.device = q.tensor().device;
  problem.tokens = q.count(-3, "tokens");
  problem.heads = q.count(-2, "heads");
  problem.value_heads = v.count(-2, "heads");
  problem.key_dim = head_size_of(q);
  problem.value_dim = head_size_of(v);
  if (problem.heads == 0 ? problem.value_heads != 0 : problem.value_heads % problem.heads != 0) {
    fail(ErrorKind::value, "v has ", problem.value_heads,
         " heads, but must have a multiple of q's ", problem.heads, " heads");
  }
  auto v_shape = q.tensor().shape;
  v_shape[q.rank() - 2] = problem.value_heads;
  v_shape[q.rank() - 1] = problem.value_dim;
  v.require_shape(std::span(v_shape).first(q.shape().values.size()),
                  "one value for each token of q");

  problem.q = q.rows(batched);
  problem.k = k.rows(batched);
  problem.v = v.rows(batched);
}

// For g and beta, which have one number for each row of v, or `channels` numbers.
Rows per_head_or_channel(const Argument& gate, const Argument& v, int channels,
                         const char* reason) {
  const bool batched = v.rank() == 4;
  const bool per_channel = gate.rank() >= v.rank();
  auto shape = v.tensor().shape;
  shape[v.rank() - 1] = channels;
  gate.require_shape(std::span(shape).first(v.shape().values.size() - (per_channel ? 0 : 1)),
                     reason);
  return per_channel ? gate.rows(batched) : gate.rows_of_one(batched);
}

void set_gates(DeltaProblem& problem, const DeltaRuleArgs& args, const Argument& v,
               const Outputs& outputs) {
  const Argument g = outputs.input({"g"}, args.g, kFloatTypes);
  problem.g = per_head_or_channel(
      g, v, problem.key_dim, "a decay for each token and value head, or for each key channel too");
  problem.gate.per_channel = g.rank() == v.rank();

  const Argument beta = outputs.input({"beta"}, args.beta, kFloatTypes);
  problem.beta =
      per_head_or_channel(beta, v, problem.value_dim,
                          "a number for each token and value head, or for each value channel too");
  problem.beta_per_channel = beta.rank() == v.rank();

  if (args.allow_neg_eigval && !args.sigmoid_beta) {
    fail(ErrorKind::value, "allow_neg_eigval is set, but it doubles beta's sigmoid, so it needs ",
         "sigmoid_beta: set that too, or double beta yourself");
  }
  problem.sigmoid_beta = args.sigmoid_beta;
  problem.beta_factor = args.allow_neg_eigval ? 2 : 1;
}

void set_bias(DeltaProblem& problem, const Argument& bias) {
  const std::int64_t heads = problem.value_heads;
  DeltaGate& gate = problem.gate;
  gate.dt_bias = bias.float_vector();
  if (!gate.per_channel) {
    bias.require_shape({heads}, "one number for each value head, as g has");
  } else if (bias.rank() == 1) {
    bias.require_shape({heads * problem.key_dim}, "[HV * K] or [HV, K], as g is per channel");
    gate.dt_bias_channel_stride = gate.dt_bias.stride;
    gate.dt_bias.stride *= problem.key_dim;
  } else {
    bias.require_shape({heads, problem.key_dim}, "[HV, K] or [HV * K], as g is per channel");
    gate.dt_bias_channel_stride = bias.tensor().strides[1];
  }
}

void set_decay(DeltaProblem& problem, const Decay& decay, const Outputs& outputs) {
  if (decay.kind > DecayKind::bounded) {
    fail(ErrorKind::value, "decay.kind is ", static_cast<int>(decay.kind),
         ", but must be given, softplus or bounded");
  }
  if (decay.kind == DecayKind::given && (decay.A_log || decay.dt_bias)) {
    fail(ErrorKind::value, decay.A_log ? "A_log" : "dt_bias",
         " is given, but only a softplus or bounded decay uses it: set decay.kind");
  }
  if (decay.kind == DecayKind::softplus && !decay.A_log) {
    fail(ErrorKind::value, "A_log is absent, but a softplus decay needs it");
  }
  if (decay.kind == DecayKind::bounded ? !std::isfinite(decay.lower_bound) || decay.lower_bound >= 0
                                       : decay.lower_bound != 0) {
    fail(ErrorKind::value, "lower_bound is ", decay.lower_bound,
         ", but must be finite and negative for a bounded decay, and 0 for any other");
  }
  problem.gate.kind = decay.kind;
  problem.gate.lower_bound = decay.lower_bound;
  if (decay.A_log) {
    const Argument a_log = outputs.input({"A_log"}, *decay.A_log, kFloatTypes);
    a_log.require_shape({problem.value_heads}, "one number for each value head");
    problem.gate.a_log = a_log.float_vector();
  }
  if (decay.dt_bias) set_bias(problem, outputs.input({"dt_bias"}, *decay.dt_bias, kFloatTypes));
}

StatePool pool_of(const Argument& states, const DeltaProblem& problem) {
  states.require_rank(4, "[count, HV, V, K]");
  const int slots = states.count(0, "states");
  states.require_shape({slots, problem.value_heads, problem.value_dim, problem.key_dim},
                       "[count, HV, V, K], with v's heads, v's head size and k's head size");
  const Tensor& tensor = states.tensor();
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .slots = slots,
          .slot_stride = tensor.strides[0],
          .head_stride = tensor.strides[1],
          .value_stride = tensor.strides[2],
          .key_stride = tensor.strides[3]};
}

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

void set_sequences(DeltaProblem& problem, const DeltaRuleArgs& args, const Argument& q,
                   const Outputs& outputs) {
  if (!args.cu_seqlens) {
    problem.sequences = q.count(0, "batch entries");
    return;
  }
  const Argument offsets = outputs.input({"cu_seqlens"}, *args.cu_seqlens, kIndexTypes);
  offsets.require_rank(1, "[N + 1] offsets");
  if (offsets.empty()) {
    fail(ErrorKind::value, "cu_seqlens is empty, but must hold N + 1 offsets for N sequences");
  }
  problem.sequences = offsets.count(0, "offsets") - 1;
  problem.cu_seqlens = offsets.index_vector();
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
    if (states.slots == problem.sequences) return;
    fail(ErrorKind::value, name, " has ", states.slots, " states, but must have one for each of ",
         problem.sequences, " sequences, unless state_slots is given");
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

void run(const DeltaRuleArgs& args, const Context& context) {
  const Argument q({"q"}, args.q, kFloatTypes);
  const Argument k({"k"}, args.k, kFloatTypes);
  const Argument v({"v"}, args.v, kFloatTypes);
  const Argument out({"out"}, args.out, kFloatTypes);
  const bool batched = !args.cu_seqlens;
  DeltaProblem problem;
  set_inputs(problem, q, k, v, batched);
  check_combination(args);

  out.require_shape(v.shape().values, "the same as v");
  problem.out = out.rows(batched);
  Outputs outputs(q);
  outputs.add(out);
  set_states(problem, args, outputs);
  for (const Argument* input : {&q, &k, &v}) outputs.check_input(*input);

  set_gates(problem, args, v, outputs);
  set_decay(problem, args.decay, outputs);
  set_sequences(problem, args, q, outputs);
  set_slots(problem, args, outputs);
  check_state_counts(problem, args);
  problem.normalize_qk = args.normalize_qk;
  problem.scale = checked_scale(args.scale, problem.key_dim);

  const Backend backend = backend_for(q);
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
