// Cuts attention under a block pattern into tasks, each of which gathers the keys of its blocks.
// Rows are cut alike for any number of threads, so the results do not depend on it.
#include "cpu/block_attention.h"

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "cpu/attention_tasks.h"
#include "cpu/block_keys.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// Short rows of blocks form bands of up to this many rows.
constexpr int kBandRows = 2 * kMinTaskRows;

// What a score costs under a mask, against one without.
constexpr double kMaskedCost = 1.15;

// As kKeyReadRows, for scattered keys.
constexpr int kKeyGatherRows = 14;

// Listing the keys of a block with fewer scores than this takes a good part of their time.
constexpr int kSmallBlockScores = 64;
constexpr int kMaxGroupsPerList = 8;

// A band is one row of blocks, in one or more tasks, or several rows of blocks in a single task.
struct Bands {
  explicit Bands(const AttentionProblem& problem)
      : group(problem.blocks.varies_by_head() ? 1 : problem.heads / problem.kv_heads),
        groups(problem.heads / group),
        sequence_rows(std::int64_t{problem.q_tokens} * group),
        block_rows(std::int64_t{std::min(problem.blocks.block_rows, problem.q_tokens)} * group),
        band_rows(std::max<std::int64_t>(kBandRows / block_rows, 1) * block_rows),
        task_rows(even_task_rows(band_rows)),
        band_tasks(ceil_div(band_rows, task_rows)),
        group_tasks(ceil_div(sequence_rows, band_rows) * band_tasks) {}

  int group;  // heads that share a KV head and a pattern
  int groups;
  std::int64_t sequence_rows;  // like the next three, for all heads of a group
  std::int64_t block_rows;
  std::int64_t band_rows;
  std::int64_t task_rows;
  std::int64_t band_tasks;
  std::int64_t group_tasks;
};

class Worker {
 public:
  // A task serves `list_groups` groups of heads from one list of keys.
  Worker(const AttentionProblem& problem, const Bands& bands, int list_groups,
         const Kernels& kernels)
      : problem_(problem),
        bands_(bands),
        list_groups_(list_groups),
        kernels_(kernels),
        keys_(problem) {}

  // Neighbouring tasks share keys. Later rows go first, because a causal mask gives them more.
  void run(std::int64_t index) {
    const std::int64_t in_group = bands_.group_tasks - 1 - index % bands_.group_tasks;
    const std::int64_t band_start = in_group / bands_.band_tasks * bands_.band_rows;
    const std::int64_t first = band_start + in_group % bands_.band_tasks * bands_.task_rows;
    const std::int64_t end =
        std::min({first + bands_.task_rows, band_start + bands_.band_rows, bands_.sequence_rows});
    if (first >= end) return;

    const std::int64_t first_group = index / bands_.group_tasks * list_groups_;
    const auto batch = static_cast<int>(first_group / bands_.groups);
    task_.sequence = problem_.sequence(batch);
    task_.sequence_idx = batch;
    task_.first_head = static_cast<int>(first_group % bands_.groups) * bands_.group;
    task_.group = bands_.group;
    task_.outputs = moved_to(problem_.outputs, batch, 0);
    task_.sinks = problem_.sinks;

    const KeyCounts counts = choose_rows(first, end);
    if (end - first <= bands_.block_rows || cheaper_together(counts)) return attend();
    for (std::int64_t row = first; row < end; row += bands_.block_rows) {
      choose_rows(row, std::min(row + bands_.block_rows, end));
      attend();
    }
  }

 private:
  KeyCounts choose_rows(std::int64_t first, std::int64_t end) {
    task_.first_row = first;
    task_.peer_rows = task_.row_count = static_cast<int>(end - first);
    return keys_.collect(task_);
  }

  // Together, a band reads each key once, but all its rows compute the keys of any.
  [[nodiscard]] bool cheaper_together(KeyCounts counts) const {
    return (kMaskedCost * task_.row_count + kKeyGatherRows) * counts.distinct <
           static_cast<double>((bands_.block_rows + kKeyGatherRows) * counts.listed);
  }

  void attend() {
    keys_.give_to(task_);
    AttentionTask task = task_;
    for (int group = 0; group < list_groups_; ++group, task.first_head += task.group) {
      kernels_.attend(problem_, task, thread_workspace(kernels_.workspace_bytes));
    }
  }

  const AttentionProblem& problem_;
  const Bands& bands_;
  int list_groups_;
  const Kernels& kernels_;
  BlockKeys keys_;
  AttentionTask task_{};
};

// At most, and on average over the rows.
double keys_per_row(const AttentionProblem& problem) {
  const BlockPattern& pattern = problem.blocks;
  const double lists = pattern.indptr.present() ? pattern.rows : 1;
  return std::min<double>(problem.kv_tokens, pattern.list_length / lists * pattern.block_keys);
}

// Heads with one pattern of small blocks share lists, as far as that leaves every thread enough
// tasks.
int groups_per_list(const AttentionProblem& problem, const Bands& bands, int threads) {
  const BlockPattern& pattern = problem.blocks;
  const std::int64_t block_scores = std::int64_t{pattern.block_rows} * pattern.block_keys;
  if (pattern.varies_by_head() || block_scores >= kSmallBlockScores) return 1;
  const std::int64_t tasks = bands.group_tasks * bands.groups * problem.batch;
  auto groups = static_cast<int>(
      std::clamp<std::int64_t>(tasks / threads / kTasksPerThread, 1, kMaxGroupsPerList));
  while (bands.groups % groups != 0) --groups;
  return groups;
}

}  // namespace

void block_attention(const AttentionProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const Bands bands(problem);
  const std::int64_t groups = std::int64_t{problem.batch} * bands.groups;
  const int threads =
      threads_for(static_cast<double>(groups * (bands.sequence_rows + kKeyReadRows)) *
                  (keys_per_row(problem) + 1) * (problem.head_dim + problem.value_dim));
  const int list_groups = groups_per_list(problem, bands, threads);
  parallel_for_workers(groups / list_groups * bands.group_tasks, threads,
                       [&] { return Worker(problem, bands, list_groups, kernels); });
}

}  // namespace foveal::cpu
