#pragma once

#include "arch/sm90/tensor_map.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/recurrent/access.h"

namespace foveal::gpu::delta::chunked::sm90 {

// See clipping_map.h.
struct Maps {
  arch::TensorMap q_map{};
  arch::TensorMap k_map{};
  arch::TensorMap v_map{};
  arch::TensorMap gate_map{};  // only for a decay per channel
  arch::TensorMap out_map{};
};

struct MappedParams : Maps, Params {
  // For few_tokens.cuh.
  Streams streams{};
  PoolAccess access{};
};

// Up to this head size, a state warp has the registers for both F and Z.
inline constexpr int kMostPairedKeys = 128;

// Defined in kernel.cuh, and compiled in a file for each instance.
template <bool PerChannel, bool Reverse>
void launch_mapped(const MappedParams& params, void* stream);

}  // namespace foveal::gpu::delta::chunked::sm90
