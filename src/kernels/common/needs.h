// The options of a call, as a set. A route lists those that its kernels know.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/fine_stage.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"

namespace foveal::gpu {

// Give a new one a name in needs.cpp.
enum class Needs : std::uint32_t {  // NOLINT(performance-enum-size): a set of bits
  none = 0,
  causal = 1U << 0,  // or any right side of a window
  window = 1U << 1,  // a left side
  q_offset = 1U << 2,
  softcap = 1U << 3,
  sinks = 1U << 4,
  varlen = 1U << 5,
  lengths = 1U << 6,
  mask = 1U << 7,
  bias = 1U << 8,
  blocks = 1U << 9,
  inner = 1U << 10,
  fp8 = 1U << 11,
  fp32 = 1U << 12,
  lse = 1U << 13,
  state = 1U << 14,
  // Backward passes and video.
  deterministic = 1U << 15,
  coarse_term = 1U << 16,
  // Paged caches.
  lists = 1U << 17,
  prefix_lens = 1U << 18,
  keep_padding = 1U << 19,
  scores = 1U << 20,
  // The delta rule.
  activations = 1U << 21,
  channel_decay = 1U << 22,
  channel_beta = 1U << 23,
  state_slots = 1U << 24,
  chunk_states = 1U << 25,
  step_states = 1U << 26,
  // More options on scores.
  alibi = 1U << 27,
  dropout = 1U << 28,
  batch_invariant = 1U << 29,
  // More of paged caches.
  later_keys = 1U << 30,  // a token may see keys after its own
  value_dim = 1U << 31,   // that is not the keys' head size
};

constexpr Needs operator|(Needs a, Needs b) {
  return Needs{static_cast<std::uint32_t>(a) | static_cast<std::uint32_t>(b)};
}

constexpr Needs without(Needs needs, Needs others) {
  return Needs{static_cast<std::uint32_t>(needs) & ~static_cast<std::uint32_t>(others)};
}

constexpr Needs first_of(Needs needs) {
  const auto bits = static_cast<std::uint32_t>(needs);
  return Needs{bits & (~bits + 1)};
}

// Of the first in the set, as the API calls it.
const char* name_of(Needs needs);

Needs needs_of(const AttentionProblem& problem);
Needs needs_of(const FineStage& stage);
Needs needs_of(const VideoProblem& problem);
Needs needs_of(const BackwardProblem& problem);
Needs needs_of(const VideoBackwardProblem& problem);
Needs needs_of(const PagedProblem& problem);
Needs needs_of(const SelectProblem& problem);
Needs needs_of(const DeltaProblem& problem);
Needs needs_of(const DeltaBackwardProblem& problem);

}  // namespace foveal::gpu
