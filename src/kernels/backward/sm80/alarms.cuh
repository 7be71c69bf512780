#pragma once

#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/backward/sm80/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

// The whole warp calls it.
FOVEAL_DEVICE bool any_alarm(const StreamedTerms& terms) {
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  int raised = 0;
#pragma unroll 8
  for (int i = tile::lane_index(); i < terms.alarm_count; i += tile::kWarpThreads) {
    raised += terms.alarms[i] ? 1 : 0;
  }
  return arch::any_lane(raised != 0);
}

}  // namespace foveal::gpu::backward::sm80
