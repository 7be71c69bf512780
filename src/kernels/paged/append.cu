// Writes new keys and values to their slots. A warp takes one token and head: its first half the
// key, and its second the value. The first warps of the grid look for slots that are named twice.
#include "kernels/paged/append.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/row_grid.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/to_fp8.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged {
namespace {

constexpr int kSideLanes = tile::kWarpThreads / 2;
constexpr int kChunkChannels = 8;
constexpr int kLaneChunks = 2;  // for heads of 256

// Comparing slots takes quadratic time, which would show with more tokens.
constexpr int kMostComparedTokens = 1024;
constexpr int kMostAuditWarps = 256;

struct AppendParams {
  AppendProblem problem;
  RowsShape shape;   // of the grid
  int audit_tokens;  // the grid's first, which stand for no token
  audit::Log log;
};

// This lane's part of a row.
struct Chunks {
  arch::Bytes16 bits[kLaneChunks];
  DType dtype;

  FOVEAL_DEVICE static int first_channel(int chunk) {
    return (chunk * kSideLanes + tile::lane_index() % kSideLanes) * kChunkChannels;
  }

  [[nodiscard]] FOVEAL_DEVICE float at(int chunk, int i) const {
    const std::uint32_t pair = bits[chunk].words[i / 2];
    return dtype == Half::kDType ? tile::unpack<Half>(pair, i % 2)
                                 : tile::unpack<BFloat16>(pair, i % 2);
  }
};

FOVEAL_DEVICE float find_scale(const Chunks& chunks, DType cache_dtype) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kLaneChunks * kChunkChannels; ++i) {
    const float size = arch::abs(chunks.at(i / kChunkChannels, i % kChunkChannels));
    if (size < kInfinity) largest = arch::max(largest, size);
  }
  return fp8_scale_for(tile::max_over_lanes<kSideLanes>(largest), cache_dtype);
}

FOVEAL_DEVICE auto quantize(const Chunks& chunks, int chunk, float scale, DType dtype) {
  float values[kChunkChannels];
#pragma unroll
  for (int i = 0; i < kChunkChannels; ++i) values[i] = chunks.at(chunk, i);
  return tile::to_fp8(values, scale, dtype);
}

FOVEAL_KERNEL(kRowGridThreads, 8)
void append_kernel(const FOVEAL_GRID_CONSTANT AppendParams params) {
  const AppendProblem& problem = params.problem;
  GridRow row(params.shape);
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (row.batch >= params.shape.batch) return;
  if (row.token < params.audit_tokens) [[unlikely]] {
    const audit::Team team{row.token * problem.heads + row.head,
                           params.audit_tokens * problem.heads};
    return params.log.record_if(audit::finds_repeat(team, problem.tokens, problem.slots),
                                audit::Fault::repeated_slots);
  }
  row.token -= params.audit_tokens;

  const AppendProblem::Side& side = tile::lane_index() < kSideLanes ? problem.k : problem.v;
  const auto* const source =
      static_cast<const std::uint16_t*>(side.source.data) + row.offset(side.source.strides);
  Chunks chunks{{}, side.source.dtype};
#pragma unroll
  for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
    const int channel = Chunks::first_channel(chunk);
    if (channel < side.width) chunks.bits[chunk] = arch::load_streaming(source + channel);
  }
  const std::int64_t slot = problem.slots[row.token];
  if (slot < 0 || slot >= problem.capacity())
    return params.log.record_if(slot >= 0, audit::Fault::slots);
  const auto [page, page_row] = problem.place_of(slot);

  const DType dtype = side.cache.dtype;
  float scale = problem.k.finds_scale || problem.v.finds_scale ? find_scale(chunks, dtype) : 1;
  const std::int64_t scale_offset = side.scale.strides.offset(page, page_row, row.head);
  if (!side.finds_scale) {
    scale = side.scale.data != nullptr ? side.scale.data[scale_offset] : 1;
  } else if (Chunks::first_channel(0) == 0) {
    side.scale.data[scale_offset] = scale;
  }

  const std::int64_t offset = side.cache.strides.offset(page, page_row, row.head);
#pragma unroll
  for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
    const int channel = Chunks::first_channel(chunk);
    if (channel >= side.width) break;
    if (is_fp8(dtype)) {
      auto* const target = static_cast<std::uint8_t*>(side.cache.data) + offset + channel;
      tile::store_vector(reinterpret_cast<std::uint32_t*>(target),
                         quantize(chunks, chunk, scale, dtype));
    } else {
      arch::store_global(static_cast<std::uint16_t*>(side.cache.data) + offset + channel,
                         chunks.bits[chunk]);
    }
  }
}

}  // namespace

void launch_append(const AppendProblem& problem, const audit::Log& log, const Context& context) {
  const int audit_warps =
      problem.tokens <= kMostComparedTokens ? std::min(problem.tokens - 1, kMostAuditWarps) : 0;
  AppendParams params{problem,
                      {1, problem.tokens, problem.heads, problem.k.width},
                      ceil_div(audit_warps, problem.heads),
                      log};
  params.shape.tokens += params.audit_tokens;
  arch::LaunchShape grid = row_grid(params.shape);
  grid.overlap_previous = true;
  for (AppendProblem::Side* const side : {&params.problem.k, &params.problem.v}) {
    if (side->width == 0) continue;
    side->source = mappable(side->source, {1, problem.tokens, problem.heads, side->width}, context);
  }
  arch::launch<append_kernel>(grid, context.stream, params);
}

}  // namespace foveal::gpu::paged
