#pragma once

#include "arch/sm90/tensor_map.h"
#include "kernels/delta/chunked/params.h"

namespace foveal::gpu::delta::chunked::sm90 {

// See clipping_map.h.
struct Maps {
  arch::TensorMap q_map{};
  arch::TensorMap k_map{};
  arch::TensorMap v_map{};
  arch::TensorMap gate_map{};  // only for a decay per channel
  arch::TensorMap out_map{};
};

struct MappedParams : Maps, Params {};

// Defined in kernel.cuh, and compiled in kda.cu and gdn.cu.
template <bool PerChannel>
void launch_mapped(const MappedParams& params, void* stream);

}  // namespace foveal::gpu::delta::chunked::sm90
