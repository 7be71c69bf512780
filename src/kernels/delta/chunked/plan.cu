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
#include "kernels/delta/prefetch.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {
namespace {

constexpr int kThreads = kCandidates;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kMostLong = kThreads;

struct PlanParams {
  Plan plan;
  DeltaProblem problem;
};

// Sums over sequences.
struct Counts {
  std::int64_t entries = 0;
  std::int64_t short_units = 0;
  int long_ones = 0;
  int few_ones = 0;  // that go token by token

  FOVEAL_DEVICE void add(const Counts& other) {
    entries += other.entries;
    short_units += other.short_units;
    long_ones += other.long_ones;
    few_ones += other.few_ones;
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
      : problem_(params.problem), plan_(params.plan), work_(params.plan.work), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    const Counts all = visit_sequences([&](const Task& task, int place, bool is_long) {
      if (!is_long) return;
      shared_.long_tasks[place] = task;
      shared_.long_units[place] = work_.units_of(task.tokens.count);
    });
    long_ones_ = std::min(all.long_ones, int{kMostLong});
    const int added = list_long_ones(choose_cut(all));
    if (long_ones_ == problem_.sequences) return;
    visit_sequences([&](const Task& task, int place, bool is_long) {
      if (!is_long) plan_.tasks[long_ones_ + added + task.sequence - place] = task;
    });
  }

 private:
  // Calls `visit` with each sequence, and the number of long ones before it.
  template <class Visit>
  FOVEAL_DEVICE Counts visit_sequences(const Visit& visit) {
    Counts all;
    for (int first = 0; first < problem_.sequences; first += kThreads) {
      const int sequence = first + thread_;
      const bool present = sequence < problem_.sequences;
      if (present) prefetch(problem_.state_slots, sequence);
      const TokenRange tokens = present ? problem_.tokens_of(sequence) : TokenRange{};
      const SequenceSlots slots = present ? problem_.slots_of(sequence) : SequenceSlots{};
      const int units = work_.units_of(tokens.count);
      const bool has_few = present && tokens.count <= work_.few_tokens;
      const bool is_long = !has_few && tokens.count > short_tokens();
      const int short_units = is_long || has_few ? 0 : units;
      const int entries = ceil_div(tokens.count, int{kDeltaChunkTokens});

      const Counts through{tile::running_sum<tile::kWarpThreads, std::int64_t>(entries),
                           tile::running_sum<tile::kWarpThreads, std::int64_t>(short_units),
                           tile::running_sum(is_long ? 1 : 0), tile::running_sum(has_few ? 1 : 0)};
      if (tile::lane_index() == tile::kWarpThreads - 1) shared_.of_warp[warp_] = through;
      arch::sync_block();
      Counts before{through.entries - entries, 0, through.long_ones - (is_long ? 1 : 0)};
      for (int warp = 0; warp < kWarps; ++warp) {
        if (warp == warp_) before.add(all);
        all.add(shared_.of_warp[warp]);
      }
      const auto entry = std::min<std::int64_t>(before.entries, problem_.chunk_states.slots);
      // Only offsets that overlap make too many long ones.
      if (present) {
        visit(Task{sequence, tokens, slots.initial, slots.final, static_cast<int>(entry), units},
              std::min(before.long_ones, int{kMostLong}), is_long && before.long_ones < kMostLong);
      }
      arch::sync_block();
    }
    return all;
  }

  [[nodiscard]] FOVEAL_DEVICE int short_tokens() const { return problem_.tokens / kMostLong; }

  // Each thread tries one candidate.
  FOVEAL_DEVICE Cut choose_cut(const Counts& all) {
    int longest = 0;
    for (int i = 0; i < long_ones_; ++i) longest = std::max(longest, shared_.long_units[i]);
    const Cut cut = candidate(thread_, longest, work_);
    Estimate estimate(work_, cut);
    estimate.add_whole(all.short_units, problem_.sequences - long_ones_ - all.few_ones);
    estimate.add_few(all.few_ones);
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
  // Or it has the halves first. Returns how many more tasks than sequences that makes.
  FOVEAL_DEVICE int list_long_ones(Cut cut) {
    const int units = thread_ < long_ones_ ? shared_.long_units[thread_] : 0;
    int rank = 0;
    int first_slot = 0;
    int slices = 0;
    int chains = 0;
    int halved = 0;
    for (int other = 0; other < long_ones_; ++other) {
      const int other_units = shared_.long_units[other];
      const int other_slices = cut.slices_of(other_units);
      if (other_units > units || (other_units == units && other < thread_)) {
        ++rank;
        first_slot += other_slices;
      }
      slices += other_slices;
      chains += other_slices > 0 ? 1 : 0;
      halved += cut.halves(other_units) ? 1 : 0;
    }
    const int added = (slices - chains) * work_.map_tasks + halved;
    Task* const closing = plan_.tasks + plan_.opening_tasks;
    for (int i = problem_.sequences + added + thread_; i < plan_.opening_tasks; i += kThreads)
      plan_.tasks[i] = {};
    for (int i = slices + thread_; i < plan_.closing_tasks; i += kThreads) closing[i] = {};
    for (int i = chains + thread_; i < plan_.chains; i += kThreads) plan_.chain_list[i] = {};
    if (thread_ >= long_ones_) return added;

    Task task = shared_.long_tasks[thread_];
    task.first_units = std::min(units, cut.first_units);
    task.chain = {first_slot, cut.slices_of(units)};
    if (rank < halved) {
      for (task.half = 0; task.half < 2; ++task.half) plan_.tasks[2 * rank + task.half] = task;
      return added;
    }
    plan_.tasks[rank < chains ? rank : rank + added] = task;
    if (rank < chains) plan_.chain_list[rank] = task.chain;
    for (task.part = 0; task.part < task.chain.slices; ++task.part)
      closing[first_slot + task.part] = task;
    for (task.part = 0; task.part < (task.chain.slices - 1) * work_.map_tasks; ++task.part)
      plan_.tasks[chains + (first_slot - rank) * work_.map_tasks + task.part] = task;
    return added;
  }

  const DeltaProblem& problem_;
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
  arch::launch<plan_kernel>({1, kThreads, sizeof(PlanStorage)}, stream,
                            PlanParams{params.plan, params.problem});
}

}  // namespace foveal::gpu::delta::chunked
