// The gated delta rule: Kimi Delta Attention (KDA) and Gated DeltaNet (GDN).
//
// Each (sequence, value head) owns a state S of V rows and K columns. For each token, in order:
//
//   S <- S diag(exp(g))
//   S <- S + beta * (v - S k) k^T
//   out = scale * S q
//
// Value head h reads head h / (HV / H) of q and k.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

// The number of tokens from one entry of `chunk_states` to the next.
inline constexpr int kDeltaChunkTokens = 64;

// How the log decay comes from the argument g. Here x = g + dt_bias.
enum class DecayKind : std::uint8_t {
  given,     // g itself
  softplus,  // -exp(A_log) * softplus(x)
  bounded,   // lower_bound * sigmoid(exp(A_log) * x)
};

struct Decay {
  DecayKind kind = DecayKind::given;
  std::optional<Tensor> A_log{};    // [HV]; softplus needs it, and bounded takes it as 0 if absent
  std::optional<Tensor> dt_bias{};  // KDA: [HV, K] or [HV * K]. GDN: [HV]
  float lower_bound = 0;            // negative if bounded, else 0
};

// Every tensor of numbers may be fp32, fp16 or bf16, but q, k and v are of one type. K and V are
// from 1 to 256. With cu_seqlens, the six tensors that have a batch axis lose it.
struct DeltaRuleArgs {
  Tensor q;     // [B, T, H, K]
  Tensor k;     // as q
  Tensor v;     // [B, T, HV, V]
  Tensor g;     // KDA: [B, T, HV, K]. GDN: [B, T, HV]
  Tensor beta;  // [B, T, HV], or [B, T, HV, V]
  Tensor out;   // as v; packed rows outside every sequence become 0

  std::optional<Tensor> cu_seqlens{};  // [N + 1] offsets; without it N is B
  std::optional<float> scale{};        // K^-0.5 if absent
  bool normalize_qk = false;           // x / sqrt(sum(x^2) + 1e-6), for each head of q and k
  bool sigmoid_beta = false;
  bool allow_neg_eigval = false;  // doubles the sigmoid
  Decay decay{};

  // States are [count, HV, V, K] with any strides, so a transposed view serves a [K, V] layout.
  // The count is N, unless slots index the tensor. To update in place, pass one view as both.
  std::optional<Tensor> initial_state{};  // zeros if absent
  std::optional<Tensor> final_state{};

  // [N]: each sequence's slot in initial_state and final_state. A negative slot marks padding:
  // that sequence starts from zeros and writes neither final_state nor step_states.
  std::optional<Tensor> state_slots{};

  // Receives the state before each chunk of each sequence, one sequence after another:
  // ceil(length / kDeltaChunkTokens) entries for each. Later entries stay as they were.
  std::optional<Tensor> chunk_states{};

  // For speculative decoding: the state after token t of sequence n goes to slot step_slots[n, t]
  // of step_states, unless that is negative. step_states may be the same view as initial_state.
  std::optional<Tensor> step_states{};
  std::optional<Tensor> step_slots{};  // [N, steps]; no sequence is longer than steps

  // [N], in place of state_slots: sequence n starts from slot step_slots[n, accepted_tokens[n] - 1]
  // of initial_state. A count below 1, or a negative slot there, marks padding.
  std::optional<Tensor> accepted_tokens{};

  // Receives what `delta_rule_backward` would otherwise compute again. It is a contiguous bf16
  // vector of at least `delta_saved_size` elements, aligned to 16 bytes, and its layout is private.
  // It needs an `out` of q's type, and goes with no slots.
  std::optional<Tensor> saved{};
};

// No two sequences may write one slot, and none may write a slot from which another starts.
FOVEAL_API void delta_rule(const DeltaRuleArgs& args, const Context& context = {});

// It depends only on q, v, beta and cu_seqlens: on their shapes, q's type and q's device. It is 0
// where nothing is worth saving, as on the CPU.
FOVEAL_API std::int64_t delta_saved_size(const DeltaRuleArgs& args);

}  // namespace foveal
