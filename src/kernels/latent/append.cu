// Writes new rows to their slots, a warp for each. The grid's first warps look for slots that are
// named twice.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/latent_keys.h"
#include "core/latent_problem.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/latent/launch.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/to_fp8.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent {
namespace {

constexpr int kWarps = 4;
constexpr int kChunkChannels = 8;
constexpr int kTurnChannels = kChunkChannels * tile::kWarpThreads;
constexpr int kTurns = ceil_div(kLatentChannels + kRopeChannels, kTurnChannels);

// Comparing slots takes quadratic time, which would show with more tokens.
constexpr int kMostComparedTokens = 1024;
constexpr int kMostAuditWarps = 256;

struct AppendParams {
  AppendLatentProblem problem;
  PackedLayout layout;
  int audit_warps;
  audit::Log log;
};

using Chunk = float[kChunkChannels];

// A group has 8 lanes or 16.
FOVEAL_DEVICE float find_scale(const Chunk& values, const AppendParams& params) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kChunkChannels; ++i) {
    if (arch::abs(values[i]) < kInfinity) largest = arch::max(largest, arch::abs(values[i]));
  }
  largest = tile::max_over_lanes<8>(largest);
  const float neighbour = arch::shuffle_xor(largest, 8);
  if (params.layout.group > 8 * kChunkChannels) largest = arch::max(largest, neighbour);
  return packed_scale_for(largest, params.problem.cache.format);
}

FOVEAL_DEVICE void store_codes(std::byte* target, Chunk& values, float scale) {
  const auto words = tile::to_fp8(values, scale, E4M3::kDType);
  reinterpret_cast<std::uint32_t*>(target)[0] = words.elements[0];
  reinterpret_cast<std::uint32_t*>(target)[1] = words.elements[1];
}

FOVEAL_DEVICE void store_packed(const AppendParams& params, std::byte* row, std::byte* scales,
                                int channel, Chunk& values) {
  const PackedLayout& layout = params.layout;
  const float scale = find_scale(values, params);
  if (channel >= layout.channels()) return;
  const bool is_code = channel < layout.codes;
  if (channel % layout.group == 0) {
    const int group = channel / layout.group;
    if (layout.has_e8m0) {
      scales[group] = is_code ? std::byte{e8m0_of(scale)} : std::byte{};
    } else if (is_code) {
      reinterpret_cast<float*>(scales)[group] = scale;
    }
  }
  if (is_code) return store_codes(row + channel, values, scale);
  tile::store_as(row + layout.tail_offset, BFloat16::kDType, channel - layout.codes, values);
}

FOVEAL_KERNEL(kWarps* tile::kWarpThreads, 8)
void append_latent_kernel(const FOVEAL_GRID_CONSTANT AppendParams params) {
  const AppendLatentProblem& problem = params.problem;
  const AppendProblem& places = problem.places;
  const LatentCache& cache = problem.cache;
  const int warp = arch::block_index() * kWarps + tile::warp_index();
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (warp < params.audit_warps) [[unlikely]] {
    return params.log.record_if(
        audit::finds_repeat({warp, params.audit_warps}, places.tokens, places.slots),
        audit::Fault::repeated_slots);
  }
  const int token = warp - params.audit_warps;
  if (token >= places.tokens) return;

  const int first_channel = tile::lane_index() * kChunkChannels;
  arch::Bytes16 bits[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int channel = turn * kTurnChannels + first_channel;
    if (channel >= cache.channels) continue;
    const bool is_rope = channel >= problem.x_channels;
    const Rows& source = is_rope ? problem.x_rope : problem.x;
    bits[turn] = arch::load_streaming(static_cast<const std::uint16_t*>(source.data) +
                                      token * source.strides.token + channel -
                                      (is_rope ? problem.x_channels : 0));
  }
  const std::int64_t slot = places.slots[token];
  if (slot < 0 || slot >= places.capacity())
    return params.log.record_if(slot >= 0, audit::Fault::slots);
  const auto [page, page_row] = places.place_of(slot);
  std::byte* const row = cache.row(page, page_row);

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int channel = turn * kTurnChannels + first_channel;
    Chunk values;
#pragma unroll
    for (int i = 0; i < kChunkChannels; ++i) {
      const std::uint32_t pair = bits[turn].words[i / 2];
      values[i] = problem.x.dtype == Half::kDType ? tile::unpack<Half>(pair, i % 2)
                                                  : tile::unpack<BFloat16>(pair, i % 2);
    }
    if (is_packed(cache.format)) {
      store_packed(params, row, cache.scales(page, page_row), channel, values);
    } else if (channel < cache.channels && cache.format == LatentFormat::e4m3) {
      store_codes(row + channel, values, cache.scale != nullptr ? *cache.scale : 1);
    } else if (channel < cache.channels) {
      arch::store_global(reinterpret_cast<std::uint16_t*>(row) + channel, bits[turn]);
    }
  }
}

}  // namespace

void launch_append(const AppendLatentProblem& problem, const audit::Log& log,
                   const Context& context) {
  const int tokens = problem.places.tokens;
  AppendParams params{problem, layout_of(problem.cache.format),
                      tokens <= kMostComparedTokens ? std::min(tokens - 1, kMostAuditWarps) : 0,
                      log};
  params.problem.x = mappable(problem.x, {1, tokens, 1, problem.x_channels}, context);
  if (problem.x_rope.data != nullptr)
    params.problem.x_rope = mappable(problem.x_rope, {1, tokens, 1, kRopeChannels}, context);
  arch::launch<append_latent_kernel>({.blocks = ceil_div(tokens + params.audit_warps, kWarps),
                                      .threads = kWarps * tile::kWarpThreads,
                                      .overlap_previous = true},
                                     context.stream, params);
}

}  // namespace foveal::gpu::latent
