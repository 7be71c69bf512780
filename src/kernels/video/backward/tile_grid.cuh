// A launch in which each block takes one tile of one head, and 16 lanes share a row.
#pragma once

#include <cstdint>

#include "arch/runtime.h"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/tiling.h"
#include "core/views.h"
#include "kernels/common/block_count.h"
#include "kernels/common/channels.cuh"

namespace foveal::gpu::video {

inline constexpr int kSlotLanes = 16;
inline constexpr int kRoundSlots = 16;
inline constexpr int kTileThreads = kRoundSlots * kSlotLanes;

struct TilePlace {
  int batch;
  int tile;
  int head;
  int first_slot;  // this thread takes every kRoundSlots-th from here
  int channel;     // may be past the end

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Rows& rows, int token) const {
    return rows.strides.offset(batch, token, head) + channel;
  }
};

struct TileGrid {
  Tiling tiling;
  int batch;
  Divisor heads;
  int width;
  Divisor tiles{tiling.count};

  TileGrid(const Tiling& of_tokens, const RowsShape& shape)
      : tiling(of_tokens), batch(shape.batch), heads(shape.heads), width(shape.width) {}

  [[nodiscard]] arch::LaunchShape launch_shape(int shared_bytes = 0) const {
    return {block_count(std::int64_t{batch} * tiling.count * heads.value()), kTileThreads,
            shared_bytes};
  }

  [[nodiscard]] FOVEAL_DEVICE TilePlace place() const {
    const int line = arch::block_index() / heads;
    const int thread = arch::thread_index();
    return {line / tiles, line % tiles, arch::block_index() % heads, thread / kSlotLanes,
            thread % kSlotLanes * kChannels};
  }
};

}  // namespace foveal::gpu::video
