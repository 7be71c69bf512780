// Cuts attention into tasks. The order of a row's sums depends only on its own sequence, so results
// do not change with the thread count or with the rest of the batch.
#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/attention_tasks.h"
#include "cpu/block_attention.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// A sequence with too few rows to occupy several threads has its keys split among them.
constexpr int kMinSplitKeys = 1024;
constexpr int kMaxSplits = 32;

struct SequencePlan : PlacedSequence {
  std::int64_t rows = 0;  // for each KV head
  TokenRange keys{};      // those that any row may see
  int splits = 1;
  std::int64_t first_task = 0;
  std::vector<float> split_states{};
};

SequencePlan plan_sequence(const AttentionProblem& problem, const PlacedSequence& placed) {
  const Sequence& sequence = placed.sequence;
  SequencePlan plan{placed};
  plan.rows = std::int64_t{sequence.rows.count} * (problem.heads / problem.kv_heads);
  if (sequence.live_queries == 0) return plan;

  plan.keys = keys_in_window(problem, sequence, {0, sequence.live_queries});
  if (plan.rows <= kMinTaskRows && !problem.batch_invariant) {
    plan.splits = std::clamp(plan.keys.count / kMinSplitKeys, 1, kMaxSplits);
  }
  return plan;
}

class Plan {
 public:
  Plan(const AttentionProblem& problem, std::span<const PlacedSequence> sequences)
      : problem_(problem), kernels_(chosen_kernels()) {
    double multiply_adds = 0;
    for (const PlacedSequence& placed : sequences) {
      if (placed.sequence.rows.count == 0) continue;
      SequencePlan& plan = sequences_.emplace_back(plan_sequence(problem, placed));
      multiply_adds += static_cast<double>(plan.rows + kKeyReadRows) * (plan.keys.count + 1) *
                       problem.kv_heads * (problem.head_dim + problem.value_dim);
      if (plan.splits > 1) {
        const std::int64_t rows = plan.splits * shape_of(plan).rows();
        plan.split_states.resize(static_cast<std::size_t>(rows * (problem.value_dim + 2)));
      }
    }
    threads_ = threads_for(multiply_adds);

    const int wanted_tasks = threads_ > 1 ? threads_ * kTasksPerThread : 1;
    number_tasks(kMaxTaskRows);
    while (task_count_ < wanted_tasks && task_rows_ > kMinTaskRows) number_tasks(task_rows_ / 2);
  }

  void run() {
    parallel_for(task_count_, threads_, [this](std::int64_t index) {
      kernels_.attend(problem_, task(index), thread_workspace(kernels_.workspace_bytes));
    });
    for (SequencePlan& plan : sequences_) {
      if (plan.splits > 1) merge_splits(plan);
    }
  }

 private:
  void number_tasks(std::int64_t task_rows) {
    task_rows_ = task_rows;
    task_count_ = 0;
    for (SequencePlan& plan : sequences_) {
      plan.first_task = task_count_;
      task_count_ += ceil_div(plan.rows, task_rows) * plan.splits * problem_.kv_heads;
    }
  }

  // Neighbouring tasks share keys. Later rows go first, because a causal mask gives them more.
  AttentionTask task(std::int64_t index) {
    SequencePlan& plan =
        *(std::ranges::upper_bound(sequences_, index, {}, &SequencePlan::first_task) - 1);
    index -= plan.first_task;
    const std::int64_t row_tasks = ceil_div(plan.rows, task_rows_);
    const std::int64_t first_row = (row_tasks - 1 - index % row_tasks) * task_rows_;
    const auto kv_head = static_cast<int>(index / row_tasks % problem_.kv_heads);
    const auto split = static_cast<int>(index / row_tasks / problem_.kv_heads);
    const auto split_start = [&](std::int64_t at) {
      return plan.keys.first + static_cast<int>(at * plan.keys.count / plan.splits);
    };
    const bool whole = plan.splits == 1;
    const int group = problem_.heads / problem_.kv_heads;
    // The two kernels sum in different orders, so an invariant call always takes the same one.
    const int peers = problem_.batch_invariant ? kMaxTaskRows : plan.sequence.live_queries;
    return {.sequence = plan.sequence,
            .sequence_idx = plan.sequence_idx,
            .first_head = kv_head * group,
            .group = group,
            .first_row = first_row,
            .row_count = static_cast<int>(std::min(task_rows_, plan.rows - first_row)),
            .peer_rows = std::int64_t{peers} * group,
            .keys = {split_start(split), split_start(split + 1) - split_start(split)},
            .paging = plan.paging,
            .outputs = whole ? final_outputs(plan) : moved_to(split_outputs(plan), split, 0),
            .sinks = whole ? problem_.options.sinks : FloatVector{}};
  }

  void merge_splits(SequencePlan& plan) const {
    const SoftmaxOutputs states = split_outputs(plan);
    const StateStack stack{.acc = states.out,
                           .row_max = states.row_max,
                           .row_sum = states.row_sum,
                           .count = plan.splits,
                           .acc_stride = states.out.strides.batch,
                           .row_max_stride = states.row_max.strides.batch,
                           .row_sum_stride = states.row_sum.strides.batch};
    merge({.shape = shape_of(plan),
           .stacks = {&stack, 1},
           .sinks = problem_.options.sinks,
           .outputs = final_outputs(plan)});
  }

  [[nodiscard]] RowsShape shape_of(const SequencePlan& plan) const {
    return {1, plan.sequence.rows.count, problem_.heads, problem_.value_dim};
  }

  [[nodiscard]] SoftmaxOutputs final_outputs(const SequencePlan& plan) const {
    return moved_to(problem_.outputs, plan.sequence.q_batch, plan.sequence.rows.first);
  }

  // Splits take the place of batch entries. A row is its acc, then its maximum and its sum.
  SoftmaxOutputs split_outputs(SequencePlan& plan) const {
    RowsShape shape = shape_of(plan);
    shape.width += 2;
    const Strides strides = shape.contiguous_strides();
    float* data = plan.split_states.data();
    return {.out = {data, DType::float32, strides},
            .row_max = {data + problem_.value_dim, strides},
            .row_sum = {data + problem_.value_dim + 1, strides}};
  }

  const AttentionProblem& problem_;
  const Kernels& kernels_;
  std::vector<SequencePlan> sequences_;
  int threads_ = 1;
  std::int64_t task_rows_ = 0;
  std::int64_t task_count_ = 0;
};

}  // namespace

void attend_sequences(const AttentionProblem& problem, std::span<const PlacedSequence> sequences) {
  Plan(problem, sequences).run();
}

void attention(const AttentionProblem& problem) {
  with_scratch("attention", [&] {
    if (problem.blocks.present()) return block_attention(problem);
    std::vector<PlacedSequence> sequences;
    sequences.reserve(static_cast<std::size_t>(problem.sequence_count()));
    for (int index = 0; index < problem.sequence_count(); ++index) {
      sequences.push_back({problem.sequence(index), index});
    }
    attend_sequences(problem, sequences);
  });
}

}  // namespace foveal::cpu
