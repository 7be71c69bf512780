// Lists each token's best keys, from their ranks. A thread block takes a token.
//
// The k best keys lie in the k runs with the best maxima, since a key of any other run has k keys
// ahead of it. So a long row takes two levels: one lists the best runs, and the other the best of
// their keys. Most of the row is never read.
//
// Blocks that start beside the scoring kernel rehearse a level while they wait. Their code would
// otherwise come from DRAM, a line at a time, when all else is done.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/common/route.h"
#include "kernels/indexer/tokens/level.cuh"
#include "kernels/indexer/tokens/params.h"
#include "kernels/indexer/tokens/plan.cuh"

namespace foveal::gpu::indexer::tokens {
namespace {

constexpr int kMostRuns = 2 * Level::kStepRanks / kRunKeys;

enum Stage : std::int8_t { kRehearsal, kRuns, kKeys };

struct Storage {
  Level::Storage level;
  std::uint32_t runs[kMostRuns];
};

struct RankParams : Params {
  bool rehearses;
};

FOVEAL_KERNEL(Level::kThreads, 2)
void rank_tokens_kernel(const FOVEAL_GRID_CONSTANT RankParams params) {
  auto& shared = arch::shared_storage<Storage>();
  const TokenProblem& problem = params.problem;
  const int index = arch::block_index();
  const int token = params.slice.first + index;
  const int topk = problem.topk;
  std::int32_t* const list = problem.lists + token * problem.list_stride;
  arch::allow_next_kernel();
  const int keys = keys_of(problem, token).keys.end;
  Level::clean(shared.level);
  arch::sync_block();

  if (keys <= topk) {
    arch::wait_for_previous_kernel();
#pragma unroll 1
    for (int entry = arch::thread_index(); entry < topk; entry += Level::kThreads) {
      list[entry * problem.entry_stride] = entry < keys ? entry : -1;
    }
    return;
  }
  const int runs = ceil_div(keys, int{kRunKeys});
  const bool by_runs = keys > Level::kStepRanks && runs > topk && topk <= kMostRuns;
#pragma unroll 1
  for (int stage = params.rehearses ? kRehearsal : kRuns; stage <= kKeys; ++stage) {
    if (stage == kRuns) arch::wait_for_previous_kernel();
    if (stage == kRuns && !by_runs) continue;
    const Level::Rank* const ranks = stage == kRuns
                                         ? params.maxima + index * (params.pitch / kRunKeys)
                                         : params.ranks + index * params.pitch;
    const int listed_keys = by_runs ? topk * kRunKeys : keys;
    const int count = stage == kRuns ? runs : listed_keys;
    Level level(shared.level, ranks, stage == kRehearsal ? Level::kStepRanks : count,
                stage == kKeys && by_runs ? shared.runs : nullptr, stage == kRehearsal);
    level.select(stage == kRehearsal ? 1 : topk, [&](int entry, int place) {
      if (stage == kKeys) {
        list[entry * problem.entry_stride] = place;
      } else {
        shared.runs[entry] = place;
      }
    });
  }
}

}  // namespace

// Few blocks ask for more shared memory than they need, so that each gets an SM of its own.
void launch_rank(const Params& params, const Call& call) {
  constexpr int kOverHalfOfHopper = 120 * 1024;
  const bool few = params.slice.count <= call.target.num_sms && call.target.hopper;
  arch::launch<rank_tokens_kernel>(
      {.blocks = params.slice.count,
       .threads = Level::kThreads,
       .shared_bytes = few ? kOverHalfOfHopper : static_cast<int>(sizeof(Storage)),
       .overlap_previous = true},
      call.context.stream, RankParams{params, few});
}

}  // namespace foveal::gpu::indexer::tokens
