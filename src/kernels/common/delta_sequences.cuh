// What every delta-rule kernel must work out from the offsets, on the device.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/views.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {

// A sequence's first entry in chunk_states. It takes a whole warp.
FOVEAL_DEVICE std::int64_t first_chunk_of(const DeltaProblem& problem, int sequence) {
  if (!problem.packed()) return std::int64_t{sequence} * problem.chunks_of(0);
  std::int64_t chunks = 0;
  for (int earlier = tile::lane_index(); earlier < sequence; earlier += tile::kWarpThreads) {
    chunks += problem.chunks_of(earlier);
  }
  return arch::shuffle(tile::running_sum(chunks), tile::kWarpThreads - 1);
}

// Zeroes one output channel of the packed rows that no sequence owns: of those rows, number `first`
// and every `step`-th after it.
FOVEAL_DEVICE void clear_unowned_rows(const DeltaProblem& problem, int head, int channel, int first,
                                      int step) {
  const TokenRange owned = problem.owned_tokens();
  const Rows& out = problem.out;
#pragma unroll 1
  for (int row = first; row < problem.tokens - owned.count; row += step) {
    const int token = row < owned.first ? row : row + owned.count;
    tile::store_as<1>(out.data, out.dtype, out.strides.offset(0, token, head) + channel, {0.0F});
  }
}

}  // namespace foveal::gpu
