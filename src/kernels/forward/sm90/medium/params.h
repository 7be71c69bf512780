// What the host hands to the kernel for medium lengths.
#pragma once

#include "arch/sm90/tensor_map.h"
#include "kernels/forward/sm90/dense/params.h"

namespace foveal::gpu::medium {

// The maps of q, k and v are those of clipping_map.h.
struct Params : dense::Params {
  arch::TensorMap bias_map;  // [key, token, head, batch]
  // A ticket stands for this many items, which differ only in their heads.
  int ticket_items = 1;
  Divisor block_tokens;
  Divisor packed_heads;
  bool transforms_scores = false;  // by a softcap, or a scale that is not positive
};

// What one warp sends to another block; see cluster_merge.cuh.
constexpr int letter_bytes(int width) { return (16 * width + 128) * 4; }

// Defined in kernel.cuh, and compiled once for each entry of kConfigs.
template <int ConfigIdx>
void launch_instance(const Params& params, void* stream);

}  // namespace foveal::gpu::medium
