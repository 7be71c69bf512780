// Finishes the rows that have partial results, by their recipes; see split_join.cuh. A task is as
// much of a row as a warp joins at once. Each lane looks at one, and the warp does those with work.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/split_join.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {
namespace {

constexpr int kMergeWarps = 8;
constexpr int kMergeThreads = kMergeWarps * tile::kWarpThreads;

// Few rows come in many pieces, and wait for memory. Many come in few, and wait for instructions.
constexpr int kManyPieces = SplitLanes::kSplitsAtOnce;
constexpr int kFewPieces = 3;

constexpr int resident_blocks(int at_once) { return at_once == kFewPieces ? 4 : 3; }

struct MergeParams {
  PagedProblem problem;
  Partials partials;
  audit::Log log;
  SplitLanes lanes;
  Divisor row_tasks;
  Divisor heads;
  Padding padding;
};

FOVEAL_DEVICE Recipe from_lane(const Recipe& own, int lane) {
  return {arch::shuffle(own.first, lane), arch::shuffle(own.second, lane),
          arch::shuffle(own.count, lane)};
}

// Without partial results, it writes a row of padding.
template <int AtOnce>
FOVEAL_DEVICE void merge(const MergeParams& params, int task, const Recipe& own,
                         const Recipe& shared, bool stores) {
  const PagedProblem& problem = params.problem;
  const Partials& partials = params.partials;
  const int channel =
      (task % params.row_tasks * params.lanes.warp_quads() + params.lanes.quad_in_warp()) *
      kQuadChannels;
  const bool exists = channel < problem.value_dim;
  const int count = own.count + shared.count;
  int index = params.lanes.first_split();
  Quad total = params.lanes.join_splits<tile::LogBase::kE, AtOnce>(exists ? count : 0, [&] {
    const bool is_own = index < own.count;
    const int piece = is_own ? index : index - own.count;
    const std::int64_t row =
        piece == 0 ? (is_own ? own.first : shared.first)
                   : (is_own ? own.second : shared.second) + (piece - 1) * partials.slot_rows;
    index += 1 << params.lanes.shift;
    const Statistics stored = partials.statistics[row];
    return Quad{
        {stored.reference, stored.sum},
        tile::load_vector<kQuadChannels>(partials.values + row * problem.value_dim + channel)};
  });
  stores = stores && exists && params.lanes.first_split() == 0;

  const int token = task / params.row_tasks / params.heads;
  const int head = task / params.row_tasks % params.heads;
  tile::RowResult result{total.statistics.reference, total.statistics.sum};
  if (count > 0 && problem.options.sinks.data != nullptr)
    result.add_sink(problem.options.sinks, head);
  result.normalize();
  if (stores && channel == 0) result.store({.lse = problem.outputs.lse}, 0, token, head);
#pragma unroll
  for (int i = 0; i < kQuadChannels; ++i) total.values.elements[i] *= result.factor;
  const Rows& out = problem.outputs.out;
  if (stores)
    tile::store_as(out.data, out.dtype, out.strides.offset(0, token, head) + channel,
                   total.values.elements);
}

template <int AtOnce>
FOVEAL_KERNEL(kMergeThreads, resident_blocks(AtOnce))
void merge_pieces_kernel(const FOVEAL_GRID_CONSTANT MergeParams params) {
  const PagedBatch& batch = params.problem.batch;
  if (arch::block_index() == 0) {
    audit::check_requests(batch, params.log, {tile::warp_index(), kMergeWarps});
    return;
  }
  const int warps = (arch::block_count() - 1) * kMergeWarps;
  Span owned{0, batch.requests * batch.request_tokens};
  if (batch.cu_seqlens_q.present()) {
    owned = {batch.cu_seqlens_q.clamped(0, 0, batch.tokens),
             batch.cu_seqlens_q.clamped(batch.requests, 0, batch.tokens)};
  }
  const int token_tasks = params.heads.value() * params.row_tasks.value();
  const int begin = params.padding.before ? 0 : owned.begin * token_tasks;
  const int end = (params.padding.after ? batch.tokens : owned.end) * token_tasks;
  // Code and parameters are cold, and the kernel ahead is still at work. So a first round, which
  // reads and writes no results, brings them into the caches.
  const int round = warps * tile::kWarpThreads;
#pragma unroll 1
  for (int first = begin + (arch::block_index() - 1) * kMergeWarps + tile::warp_index() - round;
       first < std::max(end, begin + 1); first += round) {
    const bool rehearses = first < begin;
    if (!rehearses) arch::wait_for_previous_kernel();
    const int task = first + tile::lane_index() * warps;
    const bool exists = !rehearses && task < end;
    const int token = task / params.row_tasks / params.heads;
    const bool is_owned = exists && token >= owned.begin && token < owned.end;
    const Recipe own = is_owned ? params.partials.recipes[task / params.row_tasks] : Recipe{};
    const Recipe shared = own.shared >= 0 ? params.partials.recipes[own.shared] : Recipe{};
    const bool pads = exists && !is_owned;
#pragma unroll 1
    for (std::uint32_t lanes = arch::ballot(own.count > 0 || pads) | (rehearses ? 1 : 0);
         lanes != 0; lanes &= lanes - 1) {
      const int lane = arch::lowest_bit(lanes);
      merge<AtOnce>(params, std::max(first + lane * warps, 0), from_lane(own, lane),
                    from_lane(shared, lane), !rehearses);
    }
  }
}

int most_warps(int num_sms, int at_once) {
  return (num_sms * resident_blocks(at_once) - 1) * kMergeWarps;
}

template <int AtOnce>
void launch_kernel(const MergeParams& params, int tasks, int num_sms, void* stream) {
  arch::launch<merge_pieces_kernel<AtOnce>>(
      {.blocks = 1 + ceil_div(std::min(tasks, most_warps(num_sms, AtOnce)), kMergeWarps),
       .threads = kMergeThreads,
       .overlap_previous = true},
      stream, params);
}

}  // namespace

void launch_merge(const Params& params, Padding padding, int num_sms, void* stream) {
  const PagedProblem& problem = params.problem;
  const int rows = problem.batch.tokens * problem.heads;
  const int warps = most_warps(num_sms, kManyPieces);
  const auto row_tasks = [&](int shift) {
    return ceil_div(problem.value_dim / kQuadChannels, SplitLanes{shift}.warp_quads());
  };
  const SplitLanes lanes =
      SplitLanes::for_splits(ceil_div(num_sms, problem.kv_heads), [&](int shift) {
        return row_tasks(shift) == 1 || std::int64_t{rows} * row_tasks(shift) <= warps;
      });
  const int tasks = rows * row_tasks(lanes.shift);
  MergeParams merge{
      problem,      params.partials, params.log, lanes, Divisor(row_tasks(lanes.shift)),
      params.heads, padding};
  const auto launch = tasks > 2 * warps ? launch_kernel<kFewPieces> : launch_kernel<kManyPieces>;
  launch(merge, tasks, num_sms, stream);
}

}  // namespace foveal::gpu::paged::batch
