// Stores a warpgroup's gradient.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_runs.cuh"
#include "tile/fragments.cuh"
#include "tile/row_chunks.cuh"
#include "tile/store.cuh"

namespace foveal::gpu::backward::sm90 {

// Stores one of this thread's rows from element `offset`, up to `width` channels. The whole warp
// calls it.
template <class T, int Columns>
FOVEAL_DEVICE void store_own_row(const Rows& target, std::int64_t offset, int width,
                                 const tile::Accumulator<Columns>& sums, int row) {
  if (target.dtype == DType::float32) {
    return tile::store_row(static_cast<float*>(target.data) + offset, width, sums, row, 1);
  }
  // A row's four lanes trade words for whole chunks, as long as there is one for each.
  constexpr int kTraded = Columns / 32 * 32;
  const auto columns = [&]<int First, int Count>() {
    tile::Accumulator<Count> some;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) some.values[i] = sums.values[First / 2 + i];
    return some;
  };
  T* const first = static_cast<T*>(target.data) + offset;
  if constexpr (kTraded > 0) {
    tile::store_chunks(first, width, columns.template operator()<0, kTraded>(), row);
  }
  if constexpr (kTraded < Columns) {
    tile::store_row(first + kTraded, width - kTraded,
                    columns.template operator()<kTraded, Columns - kTraded>(), row, 1);
  }
}

// Stores the sums times `factor`. If the rows that do not count were `hidden`, theirs are zeros.
template <class T, int Columns>
FOVEAL_DEVICE void store_gradient(const Rows& target, int width, const Source& place,
                                  const OwnRows& rows, bool hidden,
                                  tile::Accumulator<Columns>& sums, float factor) {
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const bool counts = hidden || rows.counts(own_row(row));
    sums.update_row(row, [&](float sum) { return counts ? sum * factor : 0; });
    const int position = rows.position(own_row(row));
    store_own_row<T>(target,
                     target.strides.offset(place.batch, place.first_token + position, place.head),
                     position < rows.owned.end ? width : 0, sums, row);
  }
}

// A warpgroup calls it.
FOVEAL_DEVICE void store_zeros(const Rows& target, int width, const Source& place, Span owned) {
  const int thread = arch::thread_index() % tile::kWarpgroupThreads;
  for (int row = owned.begin + thread / kRunLanes; row < owned.end;
       row += tile::kWarpgroupThreads / kRunLanes) {
    const std::int64_t offset =
        target.strides.offset(place.batch, place.first_token + row, place.head);
    for_own_channels(width,
                     [&](int channel) { store_channels(target, offset + channel, Channels{}); });
  }
}

}  // namespace foveal::gpu::backward::sm90
