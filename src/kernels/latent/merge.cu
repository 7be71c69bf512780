// Joins the pieces of each unit that was split; see split_join.cuh.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/latent_problem.h"
#include "kernels/common/split_join.cuh"
#include "kernels/latent/params.h"
#include "kernels/latent/results.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent {
namespace {

constexpr int kMergeThreads = kLatentChannels / kQuadChannels;
constexpr int kMergeBlocksPerSm = 5;
constexpr int kMergeWarps = kMergeThreads / tile::kWarpThreads;

struct MergeParams {
  Params call;
  SplitLanes lanes;
  int rows;
  Divisor unit_rows;
  Divisor heads;
};

using Values = tile::Vector<float, kQuadChannels>;

FOVEAL_DEVICE Values load_values(const Params& call, std::int64_t partial, int channel) {
  return tile::load_vector<kQuadChannels>(call.partial_values + partial * kLatentChannels +
                                          channel);
}

// A row of an entry, and where its pieces lie.
class MergeRow {
 public:
  FOVEAL_DEVICE MergeRow(const MergeParams& params, int row_idx)
      : entry_(row_idx / params.unit_rows),
        index_(row_idx % params.unit_rows / params.heads),
        head_(row_idx % params.unit_rows % params.heads) {}

  // Its pieces, or 0 if it is not split. Before they are written, this finds none.
  FOVEAL_DEVICE int load(const Params& call, bool are_written) {
    if (are_written) unit_ = call.split_units[entry_];
    return index_ < unit_.tokens ? unit_.pieces : 0;
  }

  [[nodiscard]] FOVEAL_DEVICE std::int64_t partial(const Params& call, int piece) const {
    return call.partial_row(call.partial_slot(unit_.first_share + piece, piece == 0),
                            head_ / call.tile_heads,
                            index_ * call.tile_heads.value() + head_ % call.tile_heads);
  }

  [[nodiscard]] FOVEAL_DEVICE float finish(const LatentProblem& problem, const RowState& state,
                                           bool stores_statistics) const {
    return finish_row(problem, state, unit_.first_token + index_, head_, stores_statistics);
  }

  FOVEAL_DEVICE void store(const Rows& out, int channel, Values values, float factor) const {
#pragma unroll
    for (int i = 0; i < kQuadChannels; ++i) values.elements[i] *= factor;
    tile::store_as(out.data, out.dtype,
                   out.strides.offset(0, unit_.first_token + index_, head_) + channel,
                   values.elements);
  }

 private:
  int entry_;
  int index_;
  int head_;
  SplitUnit unit_{};
};

// Code and parameters are cold, and the kernel ahead is still at work. So the first blocks begin
// with a pass that reads and writes no results, and brings those into the caches.
template <class Pass>
FOVEAL_DEVICE void rehearse_and_run(const Pass& pass) {
  constexpr int kRehearsingBlocks = 256;
#pragma unroll 1
  for (int turn = arch::block_index() < kRehearsingBlocks ? 0 : 1; turn < 2; ++turn) {
    if (turn == 1) {
      arch::wait_for_previous_kernel();
      arch::allow_next_kernel();
    }
    pass(turn == 1);
  }
}

// For few rows, which may have many pieces. A row has 2^shift blocks.
FOVEAL_KERNEL(kMergeThreads, kMergeBlocksPerSm)
void merge_pieces_kernel(const FOVEAL_GRID_CONSTANT MergeParams params) {
  const Params& call = params.call;
  const int shift = params.lanes.shift;
  MergeRow row(params, arch::block_index() >> shift);
  const int warp = (arch::block_index() & ((1 << shift) - 1)) * kMergeWarps +
                   arch::thread_index() / tile::kWarpThreads;
  const int channel =
      (warp * params.lanes.warp_quads() + params.lanes.quad_in_warp()) * kQuadChannels;
  rehearse_and_run([&](bool is_real) {
    const int pieces = row.load(call, is_real);
    if (is_real && pieces == 0) return;
    int piece = params.lanes.first_split();
    float largest = -kInfinity;
    const Quad total = params.lanes.join_splits<tile::LogBase::kTwo>(pieces, [&] {
      const std::int64_t partial = row.partial(call, piece);
      const RowState state = call.partial_states[partial];
      largest = arch::max(largest, state.largest);
      piece += 1 << shift;
      return Quad{{state.reference, state.sum}, load_values(call, partial, channel)};
    });
    if (call.problem.max_logits.data != nullptr)
      largest = tile::max_over_lanes<tile::kWarpThreads>(largest);
    if (!is_real || params.lanes.first_split() != 0) return;
    const RowState state{total.statistics.reference, total.statistics.sum, largest};
    row.store(call.problem.out, channel, total.values,
              row.finish(call.problem, state, channel == 0));
  });
}

// For many rows, which mostly have few pieces. A row has a warp.
FOVEAL_KERNEL(kMergeThreads, kMergeBlocksPerSm)
void merge_rows_kernel(const FOVEAL_GRID_CONSTANT MergeParams params) {
  constexpr int kAtOnce = 3;
  constexpr int kTurnChannels = tile::kWarpThreads * kQuadChannels;
  constexpr int kTurns = kLatentChannels / kTurnChannels;
  const Params& call = params.call;
  const int row_idx = arch::block_index() * kMergeWarps + arch::thread_index() / tile::kWarpThreads;
  const int channel = tile::lane_index() * kQuadChannels;
  MergeRow row(params, row_idx);
  rehearse_and_run([&](bool is_real) {
    const int pieces = row.load(call, is_real && row_idx < params.rows);
    if (is_real && pieces == 0) return;
    RowState total{-kInfinity, 0, -kInfinity};
    Values sums[kTurns] = {};
#pragma unroll 1
    for (int first = 0; first < std::max(pieces, 1); first += kAtOnce) {
      tile::Statistics states[kAtOnce + 1] = {{total.reference, total.sum}};
      Values parts[kAtOnce][kTurns] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= pieces) continue;
        const std::int64_t partial = row.partial(call, first + i);
        const RowState state = call.partial_states[partial];
        states[i + 1] = {state.reference, state.sum};
        total.largest = arch::max(total.largest, state.largest);
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn)
          parts[i][turn] = load_values(call, partial, channel + turn * kTurnChannels);
      }
      const tile::Statistics joined = tile::join<tile::LogBase::kTwo, kAtOnce + 1>(
          [&](int i) { return states[i]; },
          [&](int i, float weight) {
#pragma unroll
            for (int j = 0; j < kTurns * kQuadChannels; ++j) {
              float& sum = sums[j / kQuadChannels].elements[j % kQuadChannels];
              sum = i == 0 ? sum * weight
                           : sum + weight * parts[std::max(i - 1, 0)][j / kQuadChannels]
                                                .elements[j % kQuadChannels];
            }
          });
      total.reference = joined.reference;
      total.sum = joined.sum;
    }
    if (!is_real) return;
    const float factor = row.finish(call.problem, total, channel == 0);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      row.store(call.problem.out, channel + turn * kTurnChannels, sums[turn], factor);
  });
}

}  // namespace

void launch_merge(const Params& params, int num_sms, void* stream) {
  const LatentProblem& problem = params.problem;
  const int unit_rows = params.unit_tokens.value() * problem.heads;
  const int rows = (params.entries_are_tokens ? problem.tokens() : params.most_shares) * unit_rows;
  const int room = num_sms * kMergeBlocksPerSm;
  const SplitLanes lanes =
      SplitLanes::for_splits(params.most_shares, [&](int shift) { return rows << shift <= room; });
  const MergeParams merge{params, lanes, rows, Divisor(unit_rows), Divisor(problem.heads)};
  arch::LaunchShape shape{
      .blocks = rows << lanes.shift, .threads = kMergeThreads, .overlap_previous = true};
  if (rows <= room) return arch::launch<merge_pieces_kernel>(shape, stream, merge);
  shape.blocks = ceil_div(rows, kMergeWarps);
  arch::launch<merge_rows_kernel>(shape, stream, merge);
}

}  // namespace foveal::gpu::latent
