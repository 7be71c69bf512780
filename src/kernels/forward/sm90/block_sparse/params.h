// What the host hands to the block-sparse kernel.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "core/views.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/forward/sm90/block_sparse/steps.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::block_sparse {

// See key_map.h.
struct KeyMaps {
  arch::TensorMap step;
  arch::TensorMap piece;
};

struct Params {
  KeyMaps k_maps{};
  KeyMaps v_maps{};  // unless V is FP8
  TransposedValues values{};
  Layout layout{};
  StepPlan plan{};
  CoarseTerm coarse{};
  tile::LogitScale scale{};
  int items = 0;
  int blocks = 0;  // in the grid
  bool always_exact = false;
  // The spare warp checks the caller's indices, if there is a log.
  audit::Sequences audited{};
  audit::Log pattern_log{};
};

// Defined in kernel.cuh, and compiled once for each head size and element size.
template <int HeadDim, bool Fp8>
void launch_instance(const Params& params, void* stream);

}  // namespace foveal::gpu::block_sparse
