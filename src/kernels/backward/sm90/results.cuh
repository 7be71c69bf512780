// Stores a warpgroup's gradient.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/fragments.cuh"
#include "tile/row_chunks.cuh"
#include "tile/store.cuh"

namespace foveal::gpu::backward::sm90 {

// Stores the sums times `factor` in the channels from `first_channel`, up to `width`.
template <class T, int Columns>
FOVEAL_DEVICE void store_gradient(const Rows& target, int width, const Source& place,
                                  const OwnRows& rows, tile::Accumulator<Columns>& sums,
                                  float factor, int first_channel = 0) {
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const bool counts = rows.counts(own_row(row));
    sums.update_row(row, [&](float sum) { return counts ? sum * factor : 0; });
    const int position = rows.position(own_row(row));
    const int channels = position < rows.owned.end ? width - first_channel : 0;
    const std::int64_t offset =
        target.strides.offset(place.batch, place.first_token + position, place.head) +
        first_channel;
    if (target.dtype == DType::float32) {
      tile::store_row(static_cast<float*>(target.data) + offset, channels, sums, row, 1);
    } else {
      tile::store_chunks(static_cast<T*>(target.data) + offset, channels, sums, row);
    }
  }
}

}  // namespace foveal::gpu::backward::sm90
