// Joins the warps that had the same rows, and writes the output or the split's partial result.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "foveal/tensor.h"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/decode/sm80/results.cuh"
#include "kernels/paged/decode/sm80/storage.cuh"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

inline constexpr int kRowThreads = kThreads / tile::kWarpRows;

// `results` are those of the `slices` warps that had the row.
template <class S>
FOVEAL_DEVICE void write_row(const Params& params, const Share& share, const WarpResult<S>* results,
                             int slices, int row) {
  const PagedProblem& problem = params.problem;
  const int warp_row = row % tile::kWarpRows;
  const int first_channel = arch::thread_index() % kRowThreads * kQuadChannels;

  constexpr int kQuads = S::kHeadDim / (kRowThreads * kQuadChannels);
  float values[kQuads][kQuadChannels] = {};
  const auto statistics_of = [&](int slice) -> tile::Statistics {
    if (slice >= slices) return {};
    const Statistics stored = results[slice].statistics[warp_row];
    return {stored.maximum, stored.sum};
  };
  const auto add = [&](int slice, float weight) {
    if (slice >= slices) return;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto part = tile::load_vector<kQuadChannels>(
          &results[slice].rows[warp_row][first_channel + quad * kRowThreads * kQuadChannels]);
#pragma unroll
      for (int i = 0; i < kQuadChannels; ++i) values[quad][i] += weight * part.elements[i];
    }
  };
  const tile::Statistics total = tile::join<tile::LogBase::kTwo, kWarps>(statistics_of, add);

  const auto store = [&](void* data, DType dtype, std::int64_t offset) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int channel = first_channel + quad * kRowThreads * kQuadChannels;
      if (channel < problem.value_dim) tile::store_as(data, dtype, offset + channel, values[quad]);
    }
  };
  if (share.item.splits > 1) {
    const std::int64_t partial_row = share.partial_row(params.plan, share.item.split, row);
    if (first_channel == 0) params.partial_statistics[partial_row] = {total.reference, total.sum};
    store(params.partial_rows, DType::float32, partial_row * problem.value_dim);
    return;
  }
  const int token = share.token(params.plan, row);
  const int head = share.head(params.plan, row);
  const float factor =
      finish_row(problem, total, share.item.request, token, head, first_channel == 0);
#pragma unroll
  for (int i = 0; i < kQuads * kQuadChannels; ++i)
    values[i / kQuadChannels][i % kQuadChannels] *= factor;
  const Rows& out = problem.outputs.out;
  store(out.data, out.dtype, out.strides.offset(share.item.request, token, head));
}

template <class S>
FOVEAL_DEVICE void write_rows(const Params& params, const Share& share, const Storage<S>& storage) {
  const int slices = 1 << slice_shift(share);
#pragma unroll 1
  for (int row = arch::thread_index() / kRowThreads; row < share.rows; row += tile::kWarpRows)
    write_row(params, share, storage.results + row / tile::kWarpRows * slices, slices, row);
}

}  // namespace foveal::gpu::paged::decode::sm80
