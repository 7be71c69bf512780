// Plans a ragged batch, in one block. Long sequences go first, longest first, and may be cut. The
// short ones follow as they come, and fill the gaps.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/plan.h"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {
namespace {

constexpr int kThreads = kCandidates;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kMostLong = kThreads;

struct PlanParams {
  Plan plan;
  IndexVector offsets;
  int sequences;
  int tokens;
  int most_entries;  // of chunk_states
};

// Sums over sequences.
struct Counts {
  std::int64_t entries = 0;
  std::int64_t short_units = 0;
  int long_ones = 0;

  FOVEAL_DEVICE void add(const Counts& other) {
    entries += other.entries;
    short_units += other.short_units;
    long_ones += other.long_ones;
  }
};

struct Choice {
  float time;
  Cut cut;
};

struct PlanStorage {
  Counts of_warp[kWarps];
  Choice choices[kWarps];
  Task long_tasks[kMostLong];
  int long_units[kMostLong];
};

class Planner {
 public:
  FOVEAL_DEVICE Planner(const PlanParams& params, PlanStorage& shared)
      : params_(params), plan_(params.plan), work_(params.plan.work), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    const Counts all = visit_sequences([&](const Task& task, int place, bool is_long) {
      if (!is_long) return;
      shared_.long_tasks[place] = task;
      shared_.long_units[place] = work_.units_of(task.tokens.count);
    });
    long_ones_ = std::min(all.long_ones, int{kMostLong});
    const int maps = list_long_ones(choose_cut(all.short_units));
    if (long_ones_ == params_.sequences) return;
    visit_sequences([&](const Task& task, int place, bool is_long) {
      if (!is_long) plan_.tasks[long_ones_ + maps + task.sequence - place] = task;
    });
  }

 private:
  // Calls `visit` with each sequence, and the number of long ones before it.
  template <class Visit>
  FOVEAL_DEVICE Counts visit_sequences(const Visit& visit) {
    Counts all;
    for (int first = 0; first < params_.sequences; first += kThreads) {
      const int sequence = first + thread_;
      const bool present = sequence < params_.sequences;
      const TokenRange tokens =
          present ? token_range(params_.offsets, sequence, params_.tokens) : TokenRange{};
      const int units = work_.units_of(tokens.count);
      const bool is_long = tokens.count > short_tokens();
      const int entries = ceil_div(tokens.count, int{kDeltaChunkTokens});

      const Counts through{tile::running_sum<tile::kWarpThreads, std::int64_t>(entries),
                           tile::running_sum<tile::kWarpThreads, std::int64_t>(is_long ? 0 : units),
                           tile::running_sum(is_long ? 1 : 0)};
      if (tile::lane_index() == tile::kWarpThreads - 1) shared_.of_warp[warp_] = through;
      arch::sync_block();
      Counts before{through.entries - entries, 0, through.long_ones - (is_long ? 1 : 0)};
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp == warp_) before.add(all);
        all.add(shared_.of_warp[warp]);
      }
      const auto entry = std::min<std::int64_t>(before.entries, params_.most_entries);
      // Only offsets that overlap make too many long ones.
      if (present) {
        visit(Task{sequence, tokens, static_cast<int>(entry), units},
              std::min(before.long_ones, int{kMostLong}), is_long && before.long_ones < kMostLong);
      }
      arch::sync_block();
    }
    return all;
  }

  [[nodiscard]] FOVEAL_DEVICE int short_tokens() const { return params_.tokens / kMostLong; }

  // Each thread tries one candidate.
  FOVEAL_DEVICE Cut choose_cut(std::int64_t short_units) {
    int longest = 0;
    for (int i = 0; i < long_ones_; ++i) longest = std::max(longest, shared_.long_units[i]);
    const Cut cut = candidate(thread_, longest, work_);
    Estimate estimate(work_, cut);
    estimate.add_whole(short_units, params_.sequences - long_ones_);
    for (int i = 0; i < long_ones_; ++i) estimate.add(shared_.long_units[i]);

    const float time = estimate.time();
    const float least = -tile::max_over_lanes<tile::kWarpThreads>(-time);
    if (tile::lane_index() == arch::lowest_bit(arch::ballot(time == least)))
      shared_.choices[warp_] = {time, cut};
    arch::sync_block();
    Choice best = shared_.choices[0];
    for (const Choice& choice : shared_.choices)
      if (choice.time < best.time) best = choice;
    return best.cut;
  }

  // The opening pass has the first runs that were cut, then the maps, then the whole sequences.
  // Returns the number of maps.
  FOVEAL_DEVICE int list_long_ones(Cut cut) {
    const int units = thread_ < long_ones_ ? shared_.long_units[thread_] : 0;
    int rank = 0;
    int first_slot = 0;
    int slices = 0;
    int chains = 0;
    for (int other = 0; other < long_ones_; ++other) {
      const int other_units = shared_.long_units[other];
      const int other_slices = cut.slices_of(other_units);
      if (other_units > units || (other_units == units && other < thread_)) {
        ++rank;
        first_slot += other_slices;
      }
      slices += other_slices;
      chains += other_slices > 0 ? 1 : 0;
    }
    const int maps = (slices - chains) * work_.map_tasks;
    Task* const closing = plan_.tasks + plan_.opening_tasks;
    for (int i = params_.sequences + maps + thread_; i < plan_.opening_tasks; i += kThreads)
      plan_.tasks[i] = {};
    for (int i = slices + thread_; i < plan_.closing_tasks; i += kThreads) closing[i] = {};
    for (int i = chains + thread_; i < plan_.chains; i += kThreads) plan_.chain_list[i] = {};
    if (thread_ >= long_ones_) return maps;

    Task task = shared_.long_tasks[thread_];
    task.first_units = std::min(units, cut.first_units);
    task.chain = {first_slot, cut.slices_of(units)};
    plan_.tasks[rank < chains ? rank : rank + maps] = task;
    if (rank < chains) plan_.chain_list[rank] = task.chain;
    for (task.part = 0; task.part < task.chain.slices; ++task.part)
      closing[first_slot + task.part] = task;
    for (task.part = 0; task.part < (task.chain.slices - 1) * work_.map_tasks; ++task.part)
      plan_.tasks[chains + (first_slot - rank) * work_.map_tasks + task.part] = task;
    return maps;
  }

  const PlanParams& params_;
  const Plan& plan_;
  const Work& work_;
  PlanStorage& shared_;
  int thread_ = arch::thread_index();
  int warp_ = tile::warp_index();
  int long_ones_ = 0;
};

FOVEAL_KERNEL(kThreads, 1) void plan_kernel(const FOVEAL_GRID_CONSTANT PlanParams params) {
  arch::allow_next_kernel();
  Planner(params, arch::shared_storage<PlanStorage>()).run();
}

}  // namespace

void launch_plan(const Params& params, void* stream) {
  const DeltaProblem& problem = params.problem;
  arch::launch<plan_kernel>({1, kThreads, sizeof(PlanStorage)}, stream,
                            PlanParams{params.plan, problem.cu_seqlens, problem.sequences,
                                       problem.tokens, problem.chunk_states.slots});
}

}  // namespace foveal::gpu::delta::chunked
