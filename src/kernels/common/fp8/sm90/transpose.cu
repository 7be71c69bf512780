// A thread reads a piece, which is 4 channels of a group's 16 keys, and transposes it in registers.
// A warp takes a run of 32 pieces that are adjacent in the result, and passes them through shared
// memory so that each of its stores fills whole lines. Neighbouring warps take neighbouring heads.
#include "kernels/common/fp8/sm90/transpose.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/tile_slots.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "kernels/common/scratch.h"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/seen_keys.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using arch::Bytes16;  // one channel of a group
using tile::kWarpThreads;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kPieceChannels = 4;
constexpr int kRunChannels = kWarpThreads * kPieceChannels;

struct TransposeParams {
  AttentionProblem problem;
  Bytes16* out;
  std::uint32_t* counter;
  SeenKeys seen;
  int margin_channels;
  int batch;  // 1 if packed
  int head_pieces;
  Divisor group_pieces;
  Divisor head_runs;
  Divisor heads;
  Divisor block_keys;
};

using Staging = Bytes16[kWarps][kRunChannels];

struct GroupKeys {
  int first_token;
  std::uint32_t live;  // a bit for each key that counts; those past the group mean nothing
};

// The bits of the keys in `range`, for the group that starts at `first_key`.
FOVEAL_DEVICE std::uint32_t group_bits(const TokenRange& range, int first_key) {
  return bits_between(range.first - first_key, range.first + range.count - first_key);
}

FOVEAL_DEVICE GroupKeys find_keys(const TransposeParams& params, int batch, int head, int slot) {
  const AttentionProblem& problem = params.problem;
  const IndexVector& offsets = problem.cu_seqlens_k;
  const auto [sequence_idx, group] =
      offsets.present()
          ? find_packed_tile(offsets, problem.batch, problem.kv_tokens, kGroupKeys, slot)
          : TilePlace{batch, slot};
  const Sequence sequence = problem.sequence(sequence_idx);
  const TokenRange keys = sequence.keys;
  if (group < 0 || group >= ceil_div(keys.count, kGroupKeys)) return {0, 0};

  const int first_key = group * kGroupKeys;
  if (params.seen.words != nullptr) {
    return {first_key, params.seen.row(batch, head)[first_key / 32] >> first_key % 32};
  }
  const BlockPattern& blocks = problem.blocks;
  const std::uint32_t in_sight =
      group_bits(keys_in_window(problem, sequence, {0, sequence.live_queries}), first_key);
  if (!blocks.key_sizes.present()) return {keys.first + first_key, in_sight};
  std::uint32_t live = 0;
  const int last = (first_key + kGroupKeys - 1) / params.block_keys;
#pragma unroll 1
  for (int column = first_key / params.block_keys; column <= last && column < blocks.columns;
       ++column) {
    live |= group_bits(blocks.keys_of(column, keys.count), first_key);
  }
  return {keys.first + first_key, live & in_sight};
}

FOVEAL_DEVICE void load_piece(const TransposeParams& params, int batch, int head, int piece,
                              std::uint32_t (&words)[kGroupKeys]) {
  const int channel = piece % params.group_pieces * kPieceChannels;
  if (piece >= params.head_pieces || channel >= params.problem.value_dim) return;
  const GroupKeys keys = find_keys(params, batch, head, piece / params.group_pieces);
  const Rows& v = params.problem.v;
  const std::uint8_t* row = static_cast<const std::uint8_t*>(v.data) +
                            v.strides.offset(batch, keys.first_token, head) + channel;
#pragma unroll
  for (int key = 0; key < kGroupKeys; ++key, row += v.strides.token) {
    if ((keys.live >> key & 1) != 0) words[key] = *reinterpret_cast<const std::uint32_t*>(row);
  }
}

FOVEAL_DEVICE void transpose_piece(const std::uint32_t (&words)[kGroupKeys],
                                   Bytes16 (&channels)[kPieceChannels]) {
#pragma unroll
  for (int t = 0; t < 4; ++t) {
#pragma unroll
    for (int channel = 0; channel < kPieceChannels; channel += 2) {
      const std::uint32_t interleave = channel == 0 ? 0x5140 : 0x7362;
      const std::uint32_t early = arch::permute_bytes(words[2 * t], words[2 * t + 1], interleave);
      const std::uint32_t late =
          arch::permute_bytes(words[2 * t + 8], words[2 * t + 9], interleave);
      channels[channel].words[t] = arch::permute_bytes(early, late, 0x5410);
      channels[channel + 1].words[t] = arch::permute_bytes(early, late, 0x7632);
    }
  }
}

// Eight neighbouring lanes then touch every bank once, whether they write pieces or read lines.
FOVEAL_DEVICE int staged(int channel) { return channel ^ (channel >> 3 & 3); }

FOVEAL_KERNEL(kThreads, 6)
void transpose_kernel(const FOVEAL_GRID_CONSTANT TransposeParams params) {
  arch::allow_next_kernel();
  const int warp = tile::warp_index();
  const int lane = tile::lane_index();
  const int task = arch::block_index() * kWarps + warp;
  if (task <= (params.margin_channels - 1) / kWarpThreads) {
    const int channel = task * kWarpThreads + lane;
    if (channel < params.margin_channels) arch::store_global(params.out + channel, {});
    if (channel == 0 && params.counter != nullptr) *params.counter = 0;
  }

  const int head = task % params.heads;
  const int first_piece = task / params.heads % params.head_runs * kWarpThreads;
  const int batch = task / params.heads / params.head_runs;
  if (batch >= params.batch) return;

  std::uint32_t words[kGroupKeys] = {};
  load_piece(params, batch, head, first_piece + lane, words);
  Bytes16 channels[kPieceChannels];
  transpose_piece(words, channels);

  auto& staging = arch::shared_storage<Staging>()[warp];
#pragma unroll
  for (int i = 0; i < kPieceChannels; ++i) {
    arch::store_shared(&staging[staged(lane * kPieceChannels + i)], channels[i]);
  }
  arch::sync_warp();
#pragma unroll
  for (int i = 0; i < kPieceChannels; ++i) {
    channels[i] = arch::load_shared(&staging[staged(i * kWarpThreads + lane)]);
  }
  const std::int64_t slice = std::int64_t{batch} * params.heads.value() + head;
  Bytes16* const run = params.out + params.margin_channels +
                       (slice * params.head_pieces + first_piece) * kPieceChannels;
#pragma unroll
  for (int i = 0; i < kPieceChannels; ++i) {
    const int channel = i * kWarpThreads + lane;
    if (first_piece + channel / kPieceChannels < params.head_pieces) {
      arch::store_global(run + channel, channels[i]);
    }
  }
}

}  // namespace

TransposedValues transpose_values(const AttentionProblem& problem, int padded_value_dim,
                                  int margin_groups, const Context& context, std::uint32_t* counter,
                                  const SeenKeys& seen) {
  const bool packed = problem.cu_seqlens_k.present();
  const int batch = packed ? 1 : problem.batch;
  const std::int64_t head_groups =
      packed ? std::int64_t{problem.kv_tokens} / kGroupKeys + problem.batch
             : ceil_div(problem.kv_tokens, kGroupKeys);
  const std::int64_t batch_groups = head_groups * problem.kv_heads;
  const int group_pieces = padded_value_dim / kPieceChannels;
  const std::int64_t head_pieces = head_groups * group_pieces;
  const auto head_runs = ceil_div<std::int64_t>(head_pieces, kWarpThreads);
  const int margin_channels = margin_groups * padded_value_dim;
  const auto tasks = std::max<std::int64_t>(
      {head_runs * problem.kv_heads * batch, ceil_div(margin_channels, kWarpThreads), 1});
  if (std::max(head_pieces, tasks) > std::numeric_limits<int>::max() - kThreads) {
    throw Error(ErrorKind::not_implemented,
                "v has " + std::to_string(problem.kv_tokens) + " keys of " +
                    std::to_string(problem.value_dim) +
                    " channels; in FP8 the GPU takes less than 128 GiB for one head");
  }

  auto* const out = scratch<Bytes16>(
      context,
      std::max<std::int64_t>(margin_channels + batch * batch_groups * padded_value_dim, 1));
  arch::launch<transpose_kernel>(
      {.blocks = static_cast<int>(ceil_div<std::int64_t>(tasks, kWarps)),
       .threads = kThreads,
       .shared_bytes = sizeof(Staging)},
      context.stream,
      TransposeParams{.problem = problem,
                      .out = out,
                      .counter = counter,
                      .seen = seen,
                      .margin_channels = margin_channels,
                      .batch = batch,
                      .head_pieces = static_cast<int>(head_pieces),
                      .group_pieces = Divisor(group_pieces),
                      .head_runs = Divisor(std::max(static_cast<int>(head_runs), 1)),
                      .heads = Divisor(problem.kv_heads),
                      .block_keys = Divisor(std::max(problem.blocks.block_keys, 1))});
  return {.data = reinterpret_cast<const std::uint8_t*>(out),
          .batch_stride = batch_groups,
          .head_stride = head_groups,
          .margin_groups = margin_groups};
}

}  // namespace foveal::gpu
