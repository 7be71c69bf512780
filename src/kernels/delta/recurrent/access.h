// How the token-by-token code reaches a call's states and rows. The host works it out.
#pragma once

#include <cstdint>
#include <optional>

#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/recurrent/config.h"

namespace foveal::gpu::delta {

// How a kernel moves states. All but the last move a line of kSquare neighbouring elements at once,
// and need K and V to be multiples of that.
enum class PoolAccess : std::uint8_t { keys_32, keys_16, values_32, values_16, scattered };

inline PoolAccess access_for(const StatePool& pool, const DeltaProblem& problem) {
  const bool along_keys = pool.key_stride == 1;
  const std::int64_t multiples =
      reinterpret_cast<std::intptr_t>(pool.data) / size_of(pool.dtype) | problem.key_dim |
      problem.value_dim | (along_keys ? pool.value_stride : pool.key_stride) |
      (pool.slots > 1 ? pool.slot_stride : 0) | (problem.value_heads > 1 ? pool.head_stride : 0);
  if (multiples % kSquare != 0 || (!along_keys && pool.value_stride != 1)) {
    return PoolAccess::scattered;
  }
  if (pool.dtype == DType::float32) return along_keys ? PoolAccess::keys_32 : PoolAccess::values_32;
  return along_keys ? PoolAccess::keys_16 : PoolAccess::values_16;
}

// The one that suits every pool of the call.
inline PoolAccess common_access(const DeltaProblem& problem) {
  std::optional<PoolAccess> common;
  for (const StatePool* pool : {&problem.initial_state, &problem.final_state, &problem.chunk_states,
                                &problem.step_states}) {
    if (!pool->present()) continue;
    const PoolAccess access = access_for(*pool, problem);
    common = common.value_or(access) == access ? access : PoolAccess::scattered;
  }
  return common.value_or(PoolAccess::keys_32);
}

// An input or the output, with its strides in bytes and every special case folded into them: a lone
// token's time goes mostly to working out addresses.
struct Stream {
  char* data = nullptr;
  std::int64_t sequence_bytes = 0;
  std::int64_t token_bytes = 0;
  std::int64_t head_bytes = 0;
  int channel_bytes = 0;
  DType dtype = DType::float32;

  template <class Shape>
  [[nodiscard]] constexpr char* address(const Work<Shape>& work, unsigned token, unsigned head,
                                        int channel) const {
    return data + (work.sequence * sequence_bytes + token * token_bytes + head * head_bytes) +
           static_cast<unsigned>(channel * channel_bytes);
  }
};

struct Streams {
  Stream q, k, v, g, beta, out;
};

inline Streams streams_of(const DeltaProblem& problem) {
  const auto stream = [&](const Rows& rows, bool per_channel) {
    const int bytes = size_of(rows.dtype);
    return Stream{.data = static_cast<char*>(rows.data),
                  .sequence_bytes = problem.packed() ? 0 : rows.strides.batch * bytes,
                  .token_bytes = rows.strides.token * bytes,
                  .head_bytes = rows.strides.head * bytes,
                  .channel_bytes = per_channel ? bytes : 0,
                  .dtype = rows.dtype};
  };
  return {stream(problem.q, true),
          stream(problem.k, true),
          stream(problem.v, true),
          stream(problem.g, problem.gate.per_channel),
          stream(problem.beta, problem.beta_per_channel),
          stream(problem.out, true)};
}

}  // namespace foveal::gpu::delta
