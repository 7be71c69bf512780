#include "kernels/common/sums.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/block_count.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kClearThreads = 512;

struct ClearParams {
  arch::Bytes16* chunks;
  std::int64_t count;
};

FOVEAL_KERNEL(kClearThreads, 1) void clear_kernel(const ClearParams params) {
  const std::int64_t index =
      std::int64_t{arch::block_index()} * kClearThreads + arch::thread_index();
  if (index < params.count) arch::store_global(params.chunks + index, arch::Bytes16{});
}

struct SplitParams {
  Rows parts;
  int splits;
  Rows target;
  RowRuns runs;
};

FOVEAL_KERNEL(kRunThreads, 1) void add_splits_kernel(const SplitParams params) {
  const RunRow row = params.runs.row();
  const RowsShape& shape = params.runs.shape;
  if (row.token >= shape.tokens) return;
  const Strides& strides = params.parts.strides;
  for_own_channels(shape.width, [&](int channel) {
    Channels sum;
#pragma unroll 4
    for (int split = 0; split < params.splits; ++split) {
      const std::int64_t offset = row.offset(strides) + split * shape.batch * strides.batch;
      sum.add(load_channels(params.parts, offset + channel));
    }
    store_channels(params.target, row.offset(params.target.strides) + channel, sum);
  });
}

constexpr int kLineThreads = 256;
constexpr std::int64_t kPieceNumbers = 8192;

struct LineParams {
  const float* numbers;
  std::int64_t count;
  Divisor pieces;  // of each line
  float* sums;     // [line, piece]
};

struct WarpSums {
  float of_warp[kLineThreads / tile::kWarpThreads];
};

FOVEAL_KERNEL(kLineThreads, 1) void add_pieces_kernel(const LineParams params) {
  auto& sums = arch::shared_storage<WarpSums>();
  const int line = arch::block_index() / params.pieces;
  const std::int64_t first = arch::block_index() % params.pieces * kPieceNumbers;
  const std::int64_t end = std::min(first + kPieceNumbers, params.count);
  float sum = 0;
#pragma unroll 8
  for (std::int64_t i = first + arch::thread_index(); i < end; i += kLineThreads) {
    sum += params.numbers[line * params.count + i];
  }
  sum = tile::sum_over_lanes<tile::kWarpThreads>(sum);
  if (tile::lane_index() == 0) sums.of_warp[arch::thread_index() / tile::kWarpThreads] = sum;
  arch::sync_block();
  if (arch::thread_index() != 0) return;
  float total = 0;
  for (const float part : sums.of_warp) total += part;
  params.sums[arch::block_index()] = total;
}

}  // namespace

void add_lines(const float* numbers, int lines, std::int64_t count, float* sums,
               const Context& context) {
  for (float* target = nullptr; target != sums; numbers = target) {
    const std::int64_t pieces = std::max<std::int64_t>(ceil_div(count, kPieceNumbers), 1);
    const int blocks = block_count(lines * pieces);
    target = pieces == 1 ? sums : scratch<float>(context, blocks);
    arch::launch<add_pieces_kernel>(
        {blocks, kLineThreads, sizeof(WarpSums)}, context.stream,
        LineParams{numbers, count, Divisor(static_cast<int>(pieces)), target});
    count = pieces;
  }
}

void clear(void* memory, std::int64_t chunks, void* stream) {
  arch::launch<clear_kernel>(
      {block_count(ceil_div<std::int64_t>(chunks, kClearThreads)), kClearThreads}, stream,
      ClearParams{static_cast<arch::Bytes16*>(memory), chunks});
}

void add_splits(const Rows& parts, int splits, const Rows& target, const RowsShape& shape,
                void* stream) {
  const SplitParams params{parts, splits, target, {shape}};
  arch::launch<add_splits_kernel>(params.runs.launch_shape(), stream, params);
}

}  // namespace foveal::gpu
