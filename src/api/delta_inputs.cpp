#include "api/delta_inputs.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>

#include "api/state_slots.h"
#include "core/delta_saved.h"
#include "core/fail.h"
#include "core/half.h"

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

void set_sequences(DeltaProblem& problem, const DeltaRuleArgs& args, const Argument& q,
                   const Outputs& outputs) {
  if (!args.cu_seqlens) {
    problem.sequences = q.count(0, "batch entries");
    return;
  }
  const Argument offsets = outputs.input({"cu_seqlens"}, *args.cu_seqlens, kIndexTypes);
  problem.sequences = packed_sequences(offsets);
  problem.cu_seqlens = offsets.index_vector();
}

std::int64_t saved_size_on(Backend backend, const DeltaProblem& problem) {
  return backend == Backend::gpu ? saved_size(problem) : 0;
}

}  // namespace

DeltaInputs::DeltaInputs(const DeltaRuleArgs& args, DeltaProblem& problem)
    : q({"q"}, args.q, kFloatTypes),
      k({"k"}, args.k, kFloatTypes),
      v({"v"}, args.v, kFloatTypes),
      args_(&args),
      problem_(&problem) {
  set_inputs(problem, q, k, v, !args.cu_seqlens);
}

void DeltaInputs::finish(const Outputs& outputs) const {
  for (const Argument* input : {&q, &k, &v}) outputs.check_input(*input);
  set_gates(*problem_, *args_, v, outputs);
  set_decay(*problem_, args_->decay, outputs);
  set_sequences(*problem_, *args_, q, outputs);
  problem_->normalize_qk = args_->normalize_qk;
  problem_->scale = checked_scale(args_->scale, problem_->key_dim);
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

void require_state_for_each(const char* name, const StatePool& states, const DeltaProblem& problem,
                            const char* remedy) {
  if (states.slots == problem.sequences) return;
  fail(ErrorKind::value, name, " has ", states.slots, " states, but must have one for each of ",
       problem.sequences, " sequences", remedy);
}

void require_no_slots(const DeltaRuleArgs& args, const char* reason) {
  const auto refuse = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (tensor) fail(ErrorKind::value, name, " is given, but ", reason);
  };
  refuse("state_slots", args.state_slots);
  refuse("accepted_tokens", args.accepted_tokens);
  refuse("step_states", args.step_states);
  refuse("step_slots", args.step_slots);
}

void set_saved(DeltaProblem& problem, const Argument& saved, Backend backend) {
  constexpr int kAlignment = 16;
  const Tensor& tensor = saved.tensor();
  saved.require_rank(1, "a vector of delta_saved_size elements");
  const std::int64_t size = saved_size_on(backend, problem);
  if (tensor.shape[0] < size) {
    fail(ErrorKind::value, "saved has ", tensor.shape[0], " elements, but must have at least ",
         size, ", which is this call's delta_saved_size");
  }
  if (saved.empty()) return;
  if (tensor.shape[0] > 1 && tensor.strides[0] != 1) {
    fail(ErrorKind::value, "saved has strides ", saved.strides(),
         ", but must be contiguous (stride 1)");
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment; excess != 0) {
    fail(ErrorKind::value, "saved starts ", excess, " bytes past a multiple of ", kAlignment,
         ", but must be aligned to that");
  }
  if (size > 0) problem.saved = static_cast<BFloat16*>(tensor.data);
}

}  // namespace api

std::int64_t delta_saved_size(const DeltaRuleArgs& args) {
  const api::Argument q({"q"}, args.q, api::kFloatTypes);
  const api::Argument v({"v"}, args.v, api::kFloatTypes);
  DeltaProblem problem;
  api::set_inputs(problem, q, q, v, !args.cu_seqlens);
  api::set_sequences(problem, args, q, api::Outputs(q));
  problem.beta_per_channel = args.beta.rank == v.rank();
  return api::saved_size_on(api::backend_for(q), problem);
}

}  // namespace foveal
