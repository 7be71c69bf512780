// Moves 16 owned rows, from `first_row` of the item, between global memory and a warp's registers.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/row_chunks.cuh"

namespace foveal::gpu::backward::sm80 {

template <class T, int Width>
FOVEAL_DEVICE void load_owned(tile::Operand<T, Width>& operand, const Rows& rows, int width,
                              const Item& item, int first_row) {
  tile::RowChunks<T, Width> chunks;
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int token = item.begin + first_row + tile::fragment_row(row);
    chunks.load(row, static_cast<const T*>(rows.data) + item.owned.offset(rows.strides, token),
                token < item.end ? width : 0);
  }
  chunks.to_operand(operand);
}

// `target` is fp32, or has type T.
template <class T, int Width>
FOVEAL_DEVICE void store_owned(const tile::Accumulator<Width>& sums, const Rows& target, int width,
                               const Params& params, const Item& item, int first_row) {
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int token = item.begin + first_row + tile::fragment_row(row);
    const int own_width = token < item.end ? width : 0;
    const std::int64_t offset = item.owned.offset(target.strides, token) +
                                item.split * params.split_batches * target.strides.batch;
    if (target.dtype != DType::float32) {
      tile::store_chunks(static_cast<T*>(target.data) + offset, own_width, sums, row);
      continue;
    }
    float* const first = static_cast<float*>(target.data) + offset + tile::fragment_column();
#pragma unroll
    for (int group = 0; group < Width / 8; ++group) {
      if (8 * group >= own_width) continue;
      tile::store_vector<2>(first + 8 * group, {{sums.at(row, group, 0), sums.at(row, group, 1)}});
    }
  }
}

}  // namespace foveal::gpu::backward::sm80
