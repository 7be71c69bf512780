// Moves 16-bit rows between the caller's order and padded tiles.
#pragma once

#include <cstdint>

#include "core/tiling.h"
#include "core/views.h"
#include "kernels/video/backward/gains.h"

namespace foveal::gpu::video {

// Copies a raster of `shape` into tiles, padded with zeros. Writes their `sizes` unless it is null.
void gather_tiles(const Rows& raster, const RowsShape& shape, const Tiling& tiling,
                  const Rows& tiled, std::int32_t* sizes, void* stream);

// Each real token of `target` gets its slot of `tiled`, and its share of the gradient of its tile's
// mean, which is `d_means` over `gains`. If the caller's tiles are padded, the two are the same.
void add_mean_gradients(const Rows& tiled, const Rows& d_means, const Gains& gains,
                        const Tiling& tiling, const Rows& target, const RowsShape& shape,
                        void* stream);

}  // namespace foveal::gpu::video
