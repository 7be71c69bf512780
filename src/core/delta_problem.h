// A call of `delta_rule`, after validation.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"

namespace foveal {

inline constexpr int kMaxDeltaHeadSize = 256;
inline constexpr float kNormEpsilon = 1e-6F;
inline constexpr int kNoSlot = -1;

// [slot, value head, value channel, key channel], of fp32, fp16 or bf16. Absent means no slots.
struct StatePool {
  void* data = nullptr;
  DType dtype = DType::float32;
  int slots = 0;
  std::int64_t slot_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t value_stride = 0;
  std::int64_t key_stride = 0;

  [[nodiscard]] constexpr bool present() const { return slots > 0; }

  [[nodiscard]] constexpr int slot_or_none(std::int64_t slot) const {
    return slot >= 0 && slot < slots ? static_cast<int>(slot) : kNoSlot;
  }

  [[nodiscard]] constexpr std::int64_t offset(std::int64_t slot, std::int64_t head,
                                              std::int64_t value_idx = 0,
                                              std::int64_t key_idx = 0) const {
    return slot * slot_stride + head * head_stride + value_idx * value_stride +
           key_idx * key_stride;
  }
};

struct DeltaGate {
  DecayKind kind = DecayKind::given;
  bool per_channel = false;  // KDA; else g has one number for each (batch, token, head)
  float lower_bound = 0;
  FloatVector a_log{};
  FloatVector dt_bias{};  // its stride is between heads
  std::int64_t dt_bias_channel_stride = 0;
};

// Where a sequence's states are: each member is a valid slot or kNoSlot.
struct SequenceSlots {
  int initial = kNoSlot;
  int final = kNoSlot;
  bool padding = false;  // if so, it saves no step either
};

// Whatever the index tensors hold, the functions here give ranges and slots inside the tensors.
struct DeltaProblem {
  Device device{};
  int sequences = 0;
  int tokens = 0;  // the extent of the token axis: per batch entry, or in all when packed
  int heads = 0;   // of q and k
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  Rows q{};
  Rows k{};
  Rows v{};
  Rows g{};     // rows of one number, unless gate.per_channel
  Rows beta{};  // rows of one number, unless beta_per_channel
  Rows out{};
  IndexVector cu_seqlens{};

  float scale = 1;
  float beta_factor = 1;  // multiplies the sigmoid
  bool normalize_qk = false;
  bool sigmoid_beta = false;
  bool beta_per_channel = false;
  DeltaGate gate{};

  StatePool initial_state{};
  StatePool final_state{};
  IndexVector state_slots{};
  StatePool chunk_states{};  // check each entry with slot_or_none: the buffer may be too small

  StatePool step_states{};
  IndexVector step_slots{};  // [sequences, steps], with a stride of 1 and the two below
  std::int64_t step_slots_sequence_stride = 0;
  std::int64_t step_slots_step_stride = 0;
  int steps = 0;
  IndexVector accepted_tokens{};

  // Whether chunk_states and step_states were given, if only with no slots.
  bool wants_chunk_states = false;
  bool wants_step_states = false;

  // For the backward pass: `saved_size` elements, aligned to 16 bytes. Null if that is 0.
  BFloat16* saved = nullptr;

  [[nodiscard]] constexpr bool packed() const { return cu_seqlens.present(); }
  [[nodiscard]] constexpr int key_head(int value_head) const {
    return value_head / (value_heads / heads);
  }

  [[nodiscard]] constexpr int batch_of(int sequence) const { return packed() ? 0 : sequence; }
  [[nodiscard]] constexpr TokenRange tokens_of(int sequence) const {
    return token_range(cu_seqlens, sequence, tokens);
  }

  // The entries of chunk_states that a sequence fills. They follow those of the sequences before.
  [[nodiscard]] constexpr int chunks_of(int sequence) const {
    return ceil_div(tokens_of(sequence).count, kDeltaChunkTokens);
  }

  // The packed rows from the first offset to the last. Those outside must be written as zeros.
  [[nodiscard]] constexpr TokenRange owned_tokens() const {
    if (!packed()) return {0, tokens};
    const int first = cu_seqlens.clamped(0, 0, tokens);
    return {first, cu_seqlens.clamped(sequences, first, tokens) - first};
  }

  // Whether `tokens_of` had to clamp them.
  [[nodiscard]] constexpr bool has_bad_offsets(int sequence) const {
    if (!packed()) return false;
    const std::int64_t first = cu_seqlens[sequence];
    const std::int64_t end = cu_seqlens[sequence + 1];
    return first < 0 || end < first || end > tokens;
  }

  [[nodiscard]] constexpr SequenceSlots slots_of(int sequence) const {
    const SequenceSlots slots = named_slots_of(sequence);
    return has_bad_offsets(sequence) ? SequenceSlots{slots.initial, kNoSlot, true} : slots;
  }

  [[nodiscard]] constexpr SequenceSlots named_slots_of(int sequence) const {
    if (accepted_tokens.present()) {
      const std::int64_t accepted = accepted_tokens[sequence];
      const int initial = accepted >= 1 && accepted <= steps
                              ? initial_state.slot_or_none(listed_slot(sequence, accepted - 1))
                              : kNoSlot;
      if (initial == kNoSlot) return {.padding = true};
      return {.initial = initial, .final = final_state.slot_or_none(sequence)};
    }
    // Validation gives two pools that share state_slots the same number of slots.
    const std::int64_t slot = state_slots.present() ? state_slots[sequence] : sequence;
    const int initial = initial_state.slot_or_none(slot);
    const int final = final_state.slot_or_none(slot);
    return {initial, final, state_slots.present() && initial == kNoSlot && final == kNoSlot};
  }

  // The slot of step_states for the state after a sequence's token `step`, or kNoSlot.
  [[nodiscard]] constexpr int step_slot(int sequence, int step) const {
    return step < steps ? step_states.slot_or_none(listed_slot(sequence, step)) : kNoSlot;
  }

  // As step_slots has it, in range or not.
  [[nodiscard]] constexpr std::int64_t listed_slot(std::int64_t sequence, std::int64_t step) const {
    return step_slots[sequence * step_slots_sequence_stride + step * step_slots_step_stride];
  }
};

}  // namespace foveal
