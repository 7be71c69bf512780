// A launch in which each block takes a run of tokens of one head, and eight lanes share a row.
#pragma once

#include <cstdint>

#include "arch/runtime.h"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "kernels/common/block_count.h"
#include "kernels/common/channels.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {

inline constexpr int kRunTokens = 32;
inline constexpr int kRunLanes = 8;
inline constexpr int kRunThreads = kRunTokens * kRunLanes;

// Whether `predicate` holds in all of the `Lanes` lanes that share this one's row.
template <int Lanes>
FOVEAL_DEVICE bool in_whole_row(bool predicate) {
  const int first_lane = tile::lane_index() & -Lanes;
  return (arch::ballot(!predicate) >> first_lane & ((1U << Lanes) - 1)) == 0;
}

struct RunRow {
  int batch;
  int run;
  int token;  // may be past the end
  int head;

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Strides& strides) const {
    return strides.offset(batch, token, head);
  }
};

// The shape has rows.
struct RowRuns {
  RowsShape shape;
  Divisor heads{shape.heads};
  Divisor runs{ceil_div(shape.tokens, kRunTokens)};

  [[nodiscard]] arch::LaunchShape launch_shape(int shared_bytes = 0) const {
    return {block_count(std::int64_t{shape.batch} * runs.value() * shape.heads), kRunThreads,
            shared_bytes};
  }

  [[nodiscard]] FOVEAL_DEVICE RunRow row(int block = arch::block_index()) const {
    const int line = block / heads;
    const int run = line % runs;
    return {line / runs, run, run * kRunTokens + arch::thread_index() / kRunLanes, block % heads};
  }
};

// Calls `body` with the first of each eight channels that this lane takes.
template <class Body>
FOVEAL_DEVICE void for_own_channels(int width, const Body& body) {
  for (int channel = arch::thread_index() % kRunLanes * kChannels; channel < width;
       channel += kRunLanes * kChannels) {
    body(channel);
  }
}

}  // namespace foveal::gpu
