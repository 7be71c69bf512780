#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/context.h"

namespace foveal::gpu {

// A bit for each key, in order: whether some query of its sequence sees it, in any head of its
// group.
struct SeenKeys {
  std::uint32_t* words = nullptr;
  Strides strides{};  // 0 along an axis that broadcasts

  [[nodiscard]] constexpr std::uint32_t* row(int batch, int kv_head) const {
    return words + strides.offset(batch, 0, kv_head);
  }
};

// Queues the kernels that find them in scratch memory, for a block pattern without inner masks.
SeenKeys find_seen_keys(const AttentionProblem& problem, const Context& context);

}  // namespace foveal::gpu
