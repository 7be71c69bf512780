#include "cpu/block_tasks.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/attention_tasks.h"

namespace foveal::cpu {
namespace {

// Short rows of blocks form bands of up to this many rows.
constexpr int kBandRows = 2 * kMinTaskRows;

// What a score costs under a mask, against one without.
constexpr double kMaskedCost = 1.15;

// As kKeyReadRows, for scattered keys.
constexpr int kKeyGatherRows = 14;

}  // namespace

Bands::Bands(const AttentionProblem& problem)
    : group(problem.blocks.varies_by_head() ? 1 : problem.heads / problem.kv_heads),
      groups(problem.heads / group),
      sequence_rows(std::int64_t{problem.q_tokens} * group),
      block_rows(std::int64_t{std::min(problem.blocks.block_rows, problem.q_tokens)} * group),
      band_rows(std::max<std::int64_t>(kBandRows / block_rows, 1) * block_rows),
      task_rows(even_task_rows(band_rows)),
      band_tasks(ceil_div(band_rows, task_rows)),
      group_tasks(ceil_div(sequence_rows, band_rows) * band_tasks) {}

double keys_per_row(const AttentionProblem& problem) {
  const BlockPattern& pattern = problem.blocks;
  const double lists = pattern.indptr.present() ? pattern.rows : 1;
  return std::min<double>(problem.kv_tokens, pattern.list_length / lists * pattern.block_keys);
}

void BlockTasks::cut(int batch, int first_head, std::int64_t index,
                     const std::function<void(const AttentionTask&)>& attend) {
  const std::int64_t band_start = index / bands_.band_tasks * bands_.band_rows;
  const std::int64_t first = band_start + index % bands_.band_tasks * bands_.task_rows;
  const std::int64_t end =
      std::min({first + bands_.task_rows, band_start + bands_.band_rows, bands_.sequence_rows});
  if (first >= end) return;

  task_.sequence = problem_.sequence(batch);
  task_.sequence_idx = batch;
  task_.first_head = first_head;
  task_.group = bands_.group;
  task_.outputs = moved_to(problem_.outputs, batch, 0);
  task_.sinks = problem_.options.sinks;

  const KeyCounts counts = choose_rows(first, end);
  if (end - first <= bands_.block_rows || cheaper_together(counts)) {
    keys_.give_to(task_);
    return attend(task_);
  }
  for (std::int64_t row = first; row < end; row += bands_.block_rows) {
    choose_rows(row, std::min(row + bands_.block_rows, end));
    keys_.give_to(task_);
    attend(task_);
  }
}

KeyCounts BlockTasks::choose_rows(std::int64_t first, std::int64_t end) {
  task_.first_row = first;
  task_.peer_rows = task_.row_count = static_cast<int>(end - first);
  return keys_.collect(task_);
}

// Together, a band reads each key once, but all its rows compute the keys of any.
bool BlockTasks::cheaper_together(KeyCounts counts) const {
  return (kMaskedCost * task_.row_count + kKeyGatherRows) * counts.distinct <
         static_cast<double>((bands_.block_rows + kKeyGatherRows) * counts.listed);
}

}  // namespace foveal::cpu
