#include "kernels/video/backward/tile_order.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/tiling.h"
#include "core/views.h"
#include "kernels/common/channels.cuh"
#include "kernels/video/backward/gains.h"
#include "kernels/video/backward/tile_grid.cuh"

namespace foveal::gpu::video {
namespace {

constexpr int kLoadsInFlight = 4;

struct MoveParams {
  TileGrid grid;
  Rows source;
  Rows target;
  Rows d_means;
  Gains gains;
  std::int32_t* sizes;
};

// Calls `store` with each of this thread's slots before `end`, and its chunk of the source's row
// `token_of(slot)`, or zeros for padding.
template <class TokenOf, class Store>
FOVEAL_DEVICE void move_slots(const MoveParams& params, const TilePlace& place, int size, int end,
                              const TokenOf& token_of, const Store& store) {
#pragma unroll 1
  for (int first = place.first_slot; first < end; first += kLoadsInFlight * kRoundSlots) {
    arch::Bytes16 chunks[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int slot = first + i * kRoundSlots;
      const std::int64_t offset = place.offset(params.source, token_of(slot));
      if (slot < size) chunks[i] = arch::load_streaming(chunk_at(params.source, offset));
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int slot = first + i * kRoundSlots;
      if (slot < end) store(slot, chunks[i]);
    }
  }
}

FOVEAL_KERNEL(kTileThreads, 4) void gather_kernel(const FOVEAL_GRID_CONSTANT MoveParams params) {
  const TilePlace place = params.grid.place();
  const int volume = params.grid.tiling.volume;
  const TileBox box = params.grid.tiling.box(place.tile);
  if (params.sizes != nullptr && place.batch == 0 && place.head == 0 && arch::thread_index() == 0) {
    params.sizes[place.tile] = box.size;
  }
  if (place.channel >= params.grid.width) return;
  move_slots(
      params, place, box.size, volume, [&](int slot) { return box.token(slot); },
      [&](int slot, const arch::Bytes16& chunk) {
        const std::int64_t offset = place.offset(params.target, place.tile * volume + slot);
        arch::store_global(chunk_at(params.target, offset), chunk);
      });
}

FOVEAL_KERNEL(kTileThreads, 4) void add_means_kernel(const FOVEAL_GRID_CONSTANT MoveParams params) {
  const TilePlace place = params.grid.place();
  const TileBox box = params.grid.tiling.box(place.tile);
  if (place.channel >= params.grid.width || box.size == 0) return;
  const Channels d_mean = load_channels(params.d_means, place.offset(params.d_means, place.tile));
  const float gain = params.gains.at(place.batch, place.head, params.grid.heads.value());
  const float share = 1 / (gain * static_cast<float>(box.size));
  move_slots(
      params, place, box.size, box.size,
      [&](int slot) { return place.tile * params.grid.tiling.volume + slot; },
      [&](int slot, const arch::Bytes16& chunk) {
        Channels sum = widened(chunk, params.source.dtype);
        sum.add(d_mean, share);
        store_channels(params.target, place.offset(params.target, box.token(slot)), sum);
      });
}

}  // namespace

void gather_tiles(const Rows& raster, const RowsShape& shape, const Tiling& tiling,
                  const Rows& tiled, std::int32_t* sizes, void* stream) {
  const MoveParams params{{tiling, shape}, raster, tiled, {}, {}, sizes};
  arch::launch<gather_kernel>(params.grid.launch_shape(), stream, params);
}

void add_mean_gradients(const Rows& tiled, const Rows& d_means, const Gains& gains,
                        const Tiling& tiling, const Rows& target, const RowsShape& shape,
                        void* stream) {
  const MoveParams params{{tiling, shape}, tiled, target, d_means, gains, nullptr};
  arch::launch<add_means_kernel>(params.grid.launch_shape(), stream, params);
}

}  // namespace foveal::gpu::video
