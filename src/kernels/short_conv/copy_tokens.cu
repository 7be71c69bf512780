// Copies between any two layouts, such as a [B, C, T] array and rows of chunks. A tile passes
// through shared memory, so that a warp both reads and writes along the smaller stride.
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/short_conv_problem.h"
#include "foveal/tensor.h"
#include "kernels/common/block_count.h"
#include "kernels/short_conv/params.h"

namespace foveal::gpu::conv {
namespace {

constexpr int kSide = 64;
constexpr int kCopyThreads = 256;
constexpr int kLinesAtOnce = kCopyThreads / kSide;

struct Tile {
  std::uint32_t elements[kSide][kSide + 1];  // [row, channel]; the gap avoids bank conflicts
};

struct CopySide {
  ChannelRows rows;
  bool along_channels;
};

struct CopyParams {
  CopySide source;
  CopySide target;
  int rows;
  int channels;
  Divisor row_tiles;
  Divisor channel_tiles;
};

// Calls `move(turn, exists, address, in_tile)` for each of this thread's elements.
template <class Bits, class Move>
FOVEAL_DEVICE void for_own_elements(const CopyParams& params, const CopySide& side,
                                    const Move& move) {
  auto& tile = arch::shared_storage<Tile>();
  const int line_of_tiles = arch::block_index() / params.channel_tiles;
  const int first_row = line_of_tiles % params.row_tiles * kSide;
  const int first_channel = arch::block_index() % params.channel_tiles * kSide;
  const int along = arch::thread_index() % kSide;
  const int across = arch::thread_index() / kSide;
  const int row_step = side.along_channels ? kLinesAtOnce : 0;
  const int channel_step = kLinesAtOnce - row_step;
  int row = side.along_channels ? across : along;
  int channel = side.along_channels ? along : across;
  Bits* element =
      static_cast<Bits*>(side.rows.data) +
      side.rows.offset(line_of_tiles / params.row_tiles, first_row + row, first_channel + channel);
#pragma unroll
  for (int turn = 0; turn < kSide / kLinesAtOnce; ++turn) {
    move(turn, first_row + row < params.rows && first_channel + channel < params.channels, element,
         tile.elements[row][channel]);
    row += row_step;
    channel += channel_step;
    element += side.rows.offset(0, row_step, channel_step);
  }
}

template <class Bits>
FOVEAL_DEVICE void copy_tile(const CopyParams& params) {
  // The loads all go before the first store, which might otherwise alias them.
  std::uint32_t loaded[kSide / kLinesAtOnce];
  for_own_elements<Bits>(params, params.source,
                         [&](int turn, bool exists, Bits* element, std::uint32_t& /*in_tile*/) {
                           loaded[turn] = exists ? *element : 0;
                         });
  for_own_elements<Bits>(params, params.source,
                         [&](int turn, bool /*exists*/, Bits* /*element*/, std::uint32_t& in_tile) {
                           in_tile = loaded[turn];
                         });
  arch::sync_block();
  for_own_elements<Bits>(params, params.target,
                         [&](int /*turn*/, bool exists, Bits* element, std::uint32_t& in_tile) {
                           if (exists) *element = static_cast<Bits>(in_tile);
                         });
}

FOVEAL_KERNEL(kCopyThreads, 4)
void copy_tokens_kernel(const FOVEAL_GRID_CONSTANT CopyParams params) {
  if (params.source.rows.dtype == DType::float32) return copy_tile<std::uint32_t>(params);
  copy_tile<std::uint16_t>(params);
}

}  // namespace

void copy_tokens(const ShortConvProblem& problem, const ChannelRows& source,
                 const ChannelRows& target, void* stream) {
  // In decode, the batch entries fill a tile's rows.
  const bool is_decode = problem.tokens == 1;
  const int entries = is_decode ? 1 : problem.entries();
  const int rows = is_decode ? problem.entries() : problem.tokens;
  const auto side_of = [&](ChannelRows view) {
    if (is_decode) std::swap(view.entry_stride, view.row_stride);
    return CopySide{
        view, view.row_stride == 0 || std::abs(view.channel_stride) <= std::abs(view.row_stride)};
  };
  const int row_tiles = ceil_div(rows, kSide);
  const int channel_tiles = ceil_div(problem.channels, kSide);
  arch::launch<copy_tokens_kernel>(
      {block_count(std::int64_t{entries} * row_tiles * channel_tiles), kCopyThreads, sizeof(Tile)},
      stream,
      CopyParams{side_of(source), side_of(target), rows, problem.channels, Divisor(row_tiles),
                 Divisor(channel_tiles)});
}

}  // namespace foveal::gpu::conv
