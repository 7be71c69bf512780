// The faults that each device has recorded, and that no call has raised yet.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/common/audit/log.h"

namespace foveal::gpu::audit {

// Those that take indices.
enum class Operation : std::uint8_t {
  attention,
  attention_state,
  attention_backward,
  video_sparse_attention,
  video_sparse_attention_backward,
  paged_attention,
  select_blocks,
  rank_blocks,
  select_tokens,
  score_tokens,
  append_kv,
  latent_attention,
  append_latent,
  delta_rule_backward,
  short_conv,
  short_conv_backward,
  delta_rule,
};

// For one call, on a stream of the current device.
Log open_log(int device, Operation operation, void* stream);

// Throws a `PendingError` for all that the device has recorded so far. It does not wait.
void raise_recorded(int device);

// Those for which a log was ever opened.
std::vector<int> devices_with_logs();

}  // namespace foveal::gpu::audit
