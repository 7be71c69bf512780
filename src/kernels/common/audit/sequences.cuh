#pragma once

#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/audit/team.cuh"

namespace foveal::gpu::audit {

FOVEAL_DEVICE void check(const Sequences& sequences, const Team& team) {
  const Log& log = sequences.log;
  if (!log.present()) return;
  team.each_to_a_thread(sequences.count + 1, [&](int index) {
#pragma unroll 1
    for (const Sequences::Side& side : sequences.sides) {
      if (side.offsets.present()) {
        log.record_if(is_bad_offset(side.offsets, index, sequences.count, side.tokens),
                      side.offsets_fault);
      }
      if (!side.lengths.present() || index == sequences.count) continue;
      const int tokens = token_range(side.offsets, index, side.tokens).count;
      log.record_if(is_outside(side.lengths[index], tokens), side.lengths_fault);
    }
  });
}

}  // namespace foveal::gpu::audit
