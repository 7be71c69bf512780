// Adds up the records' terms of d_dt_bias and d_a_log, in a fixed order. A block takes 32 columns.
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/delta/backward/chunked/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {
namespace {

constexpr int kSumWarps = 32;

struct SumParams {
  const float* terms;
  int rows;
  int columns;
  int bias_columns;
  float* d_dt_bias;
  float* d_a_log;
};

struct WarpSums {
  float of_warp[kSumWarps][tile::kWarpThreads];
};

FOVEAL_KERNEL(kSumWarps* tile::kWarpThreads, 1) void parameter_sums_kernel(const SumParams params) {
  auto& sums = arch::shared_storage<WarpSums>();
  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const int column = arch::block_index() * tile::kWarpThreads + lane;
  arch::wait_for_previous_kernel();
  float sum = 0;
  if (column < params.columns) {
#pragma unroll 8
    for (std::int64_t row = warp; row < params.rows; row += kSumWarps)
      sum += params.terms[row * params.columns + column];
  }
  sums.of_warp[warp][lane] = sum;
  arch::sync_block();
  if (warp > 0 || column >= params.columns) return;
  for (int other = 1; other < kSumWarps; ++other) sum += sums.of_warp[other][lane];
  if (column < params.bias_columns) {
    if (params.d_dt_bias != nullptr) params.d_dt_bias[column] = sum;
  } else if (params.d_a_log != nullptr) {
    params.d_a_log[column - params.bias_columns] = sum;
  }
}

}  // namespace

void launch_parameter_sums(const GradientParams& params, void* stream) {
  const int columns = params.terms_per_row();
  arch::launch<parameter_sums_kernel>(
      {.blocks = ceil_div(columns, tile::kWarpThreads),
       .threads = kSumWarps * tile::kWarpThreads,
       .shared_bytes = sizeof(WarpSums),
       .overlap_previous = true},
      stream,
      SumParams{params.parameter_terms, kHalves * params.records, columns, params.bias_terms(),
                params.problem.d_dt_bias, params.problem.d_a_log});
}

}  // namespace foveal::gpu::delta::backward::chunked
