#include "kernels/common/round_rows.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

struct RoundParams {
  Rows source;
  Rows target;
  RowScalars lifts;
  RowRuns runs;
};

// Weights of up to 1 are multiplied by it, so it must fit fp16 too. The whole warp calls it.
FOVEAL_DEVICE float find_lift(const Rows& rows, const RunRow& row, int width) {
  constexpr float kLimit = 0x1p15F;
  constexpr std::uint32_t kExponentBits = 0x7F800000;
  float largest = 0;
  for_own_channels(width, [&](int channel) {
    const Channels channels = load_channels(rows, row.offset(rows.strides) + channel);
#pragma unroll
    for (const float value : channels.values) largest = arch::max(largest, arch::abs(value));
  });
  largest = tile::max_over_lanes<kRunLanes>(largest);
  const float power = arch::float_from_bits(arch::float_bits(largest) & kExponentBits);
  return power < kLimit ? 1 : power < kLimit * kLimit ? 2 * power / kLimit : kLimit;
}

FOVEAL_KERNEL(kRunThreads, 1) void round_rows_kernel(const RoundParams params) {
  const RunRow row = params.runs.row();
  const int width = row.token < params.runs.shape.tokens ? params.runs.shape.width : 0;
  const RowScalars& lifts = params.lifts;
  const float lift = lifts.data != nullptr ? find_lift(params.source, row, width) : 1;
  for_own_channels(width, [&](int channel) {
    Channels lowered;
    lowered.add(load_channels(params.source, row.offset(params.source.strides) + channel),
                1 / lift);
    store_channels(params.target, row.offset(params.target.strides) + channel, lowered);
    if (channel == 0 && lifts.data != nullptr) lifts.data[row.offset(lifts.strides)] = lift;
  });
}

}  // namespace

Rows rounded_to(DType dtype, const Rows& rows, const RowsShape& shape, const RowScalars& lifts,
                const Context& context) {
  if (rows.dtype == dtype) return rows;
  const RoundParams params{rows, scratch_rows(context, dtype, shape), lifts, {shape}};
  arch::launch<round_rows_kernel>(params.runs.launch_shape(), context.stream, params);
  return params.target;
}

}  // namespace foveal::gpu
