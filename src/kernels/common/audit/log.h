// How a kernel tells the host of a bad index: it stores its call's stamp in the fault's word, which
// is in the host's memory. A valid call never touches those words. pending.h has the host's side.
#pragma once

#include <cstdint>

namespace foveal::gpu::audit {

// One fault can cause later ones in this order, as a bad length leads to pages that were never
// meant to be read. So a call is blamed for its first.
enum class Fault : std::uint8_t {
  cu_seqlens_q,
  cu_seqlens_k,
  cu_seqlens,
  q_lens,
  kv_lens,
  seq_lens,
  prefix_lens,
  q_block_sizes,
  kv_block_sizes,
  indptr,
  counts,
  indices,
  inner_indices,
  video_blocks,
  paged_blocks,
  block_table,
  slots,
  repeated_slots,
  accepted_tokens,
  state_slots,
  step_slots,
  few_steps,
  few_chunk_states,
  repeated_state_slots,
  repeated_step_slots,
};

inline constexpr int kFaults = static_cast<int>(Fault::repeated_step_slots) + 1;

struct Log {
  volatile std::uint32_t* words = nullptr;  // null if the call has no index to audit
  std::uint32_t stamp = 0;                  // never 0, which stands for no fault

  [[nodiscard]] constexpr bool present() const { return words != nullptr; }

  constexpr void record_if(bool found, Fault fault) const {
    if (found) [[unlikely]] {
      if (present()) words[static_cast<int>(fault)] = stamp;
    }
  }
};

}  // namespace foveal::gpu::audit
