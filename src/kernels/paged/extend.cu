// Rotates new keys and queries, and writes keys and values behind each sequence's own. A warp moves
// one row at a time.
//
// One bad index must stop every store, so each warp first checks all sequences. The grid is no
// larger than the GPU, which keeps that linear in the batch. A table is too long for this: an
// earlier launch of the same kernel checks it, and leaves its verdicts in the new lengths.
#include "kernels/paged/extend.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/extend_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/audit/team.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kBlocksPerSm = 4;
constexpr int kChunkChannels = 8;
constexpr int kRefused = -1;

struct ExtendParams {
  ExtendProblem problem;
  bool only_checks_pages;
};

FOVEAL_DEVICE bool has_flaw(const ExtendProblem& problem, int sequence) {
  return problem.flaw_of(sequence) != ExtendProblem::Flaw::none;
}

FOVEAL_DEVICE void check_pages(const ExtendProblem& problem, int sequence) {
  bool is_bad = has_flaw(problem, sequence);
  if (!is_bad) {
    const TokenRange columns = problem.used_columns(sequence);
    is_bad = audit::one_warp().finds(columns.first, columns.first + columns.count, [&](int column) {
      return !problem.has_page(sequence, column);
    });
  }
  is_bad = arch::any_lane(is_bad);
  if (tile::lane_index() > 0) return;
  problem.new_lengths[sequence] = is_bad ? kRefused : problem.new_length(sequence);
}

FOVEAL_DEVICE void copy_channels(const std::uint16_t* source, std::uint16_t* target, int count) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(source) | reinterpret_cast<std::uintptr_t>(target);
  const int lane = tile::lane_index();
  if (addresses % sizeof(arch::Bytes16) == 0 && count % kChunkChannels == 0) {
    const int channel = lane * kChunkChannels;
    if (channel >= count) return;
    arch::store_global(target + channel, arch::load_streaming(source + channel));
    return;
  }
  for (int channel = lane; channel < count; channel += tile::kWarpThreads) {
    target[channel] = source[channel];
  }
}

FOVEAL_DEVICE void move_row(const ExtendProblem& problem, const RowMove& move) {
  const auto* const source =
      static_cast<const std::uint16_t*>(move.source->data) + move.source_offset;
  auto* const target = static_cast<std::uint16_t*>(move.target->data) + move.target_offset;
  const DType dtype = problem.q.dtype;
  const Rotation& rotation = problem.rotation;
  for (int pair = tile::lane_index(); pair < move.pairs; pair += tile::kWarpThreads) {
    const auto entry_of = [&](const Rows& table) {
      return tile::load_element(table.data, table.dtype,
                                move.position * table.strides.token + pair);
    };
    float first[]{tile::load_element(source, dtype, rotation.channel(pair, 0))};
    float second[]{tile::load_element(source, dtype, rotation.channel(pair, 1))};
    Rotation::turn(first[0], second[0], entry_of(rotation.cos), entry_of(rotation.sin));
    tile::store_as(target, dtype, rotation.channel(pair, 0), first);
    tile::store_as(target, dtype, rotation.channel(pair, 1), second);
  }
  const int turned = 2 * move.pairs;
  copy_channels(source + turned, target + turned, problem.head_dim - turned);
}

FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void extend_kernel(const FOVEAL_GRID_CONSTANT ExtendParams params) {
  const ExtendProblem& problem = params.problem;
  const audit::Team grid{arch::block_index() * kWarps + tile::warp_index(),
                         arch::block_count() * kWarps};
  if (params.only_checks_pages) {
    return grid.each_to_a_warp(problem.batch, [&](std::int64_t sequence) {
      check_pages(problem, static_cast<int>(sequence));
    });
  }

  const bool is_checked = problem.table.present();
  const bool is_refused = arch::any_lane(audit::one_warp().finds(0, problem.batch, [&](int each) {
    return is_checked ? problem.new_lengths[each] == kRefused : has_flaw(problem, each);
  }));
  // This cannot change what another warp finds above.
  if (is_refused || !is_checked) {
    grid.each_to_a_thread(problem.batch, [&](int sequence) {
      problem.new_lengths[sequence] = is_refused ? kRefused : problem.new_length(sequence);
    });
  }
  if (is_refused) return;

  const int moves = problem.moves();
  grid.each_to_a_warp(std::int64_t{problem.batch} * moves, [&](std::int64_t row) {
    move_row(problem, problem.move(static_cast<int>(row / moves), static_cast<int>(row % moves)));
  });
}

}  // namespace

void launch_extend(const ExtendProblem& problem, int num_sms, const Context& context) {
  const auto launch = [&](int sequence_warps, bool only_checks_pages) {
    const auto blocks =
        ceil_div<std::int64_t>(std::int64_t{problem.batch} * sequence_warps, kWarps);
    const int most_blocks = num_sms * kBlocksPerSm;
    const arch::LaunchShape grid{
        .blocks = static_cast<int>(std::clamp<std::int64_t>(blocks, 1, most_blocks)),
        .threads = kThreads};
    arch::launch<extend_kernel>(grid, context.stream, ExtendParams{problem, only_checks_pages});
  };
  if (problem.table.present()) launch(1, true);
  launch(problem.moves(), false);
}

}  // namespace foveal::gpu::paged
