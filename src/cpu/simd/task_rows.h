// The rows of an attention task: where each one lies, which keys it sees, and its result so far.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/row_total.h"

namespace foveal::cpu::FOVEAL_ISA {

// Sums are taken in three levels (a tile of keys, a span of tiles, the row's total), so that their
// rounding errors do not grow with the length. Tiles and spans start at multiples of their size,
// so that a row's sums do not depend on the rows that share its task.
inline constexpr int kTileKeys = 64;
inline constexpr int kSpanKeys = 64 * kTileKeys;

// Keys count from the sequence's first.
struct KeyRange {
  int first;
  int end;

  [[nodiscard]] int size() const { return end - first; }
  [[nodiscard]] bool empty() const { return end <= first; }
  [[nodiscard]] bool covers(KeyRange other) const {
    return first <= other.first && other.end <= end;
  }
  [[nodiscard]] KeyRange within(KeyRange other) const {
    return {larger(first, other.first), smaller(end, other.end)};
  }
};

// Cuts `keys` at the multiples of kSize.
template <int kSize, class Function>
FOVEAL_INLINE void for_each_piece(KeyRange keys, Function function) {
  while (!keys.empty()) {
    const int end = smaller(keys.end, (keys.first / kSize + 1) * kSize);
    function(KeyRange{keys.first, end});
    keys.first = end;
  }
}

// What the mask does to some scores.
struct MaskEffect {
  Ints shows{};
  Ints changes{};

  [[nodiscard]] bool hides_all() const { return !any(shows); }
  [[nodiscard]] bool changes_any() const { return any(changes); }
};

class TaskRows {
 public:
  void start(const AttentionProblem& problem, const AttentionTask& task) {
    problem_ = &problem;
    task_ = &task;
    const int group = problem.heads / problem.kv_heads;
    const Sequence& sequence = task.sequence;
    const auto clamped = [&](std::int64_t key) {
      const int end = task.keys.first + task.keys.count;
      return static_cast<int>(
          smaller<std::int64_t>(larger<std::int64_t>(key, task.keys.first), end));
    };

    auto query = static_cast<int>(task.first_row / group);
    auto member = static_cast<int>(task.first_row % group);
    live_count_ = 0;
    for (int row = 0; row < task.row_count; ++row) {
      query_[row] = query;
      head_[row] = task.kv_head * group + member;
      const std::int64_t position = sequence.q_offset + query;
      first_key_[row] = clamped(position - problem.window_left);
      end_key_[row] = clamped(position + problem.window_right + 1);
      totals_[row].clear(problem.value_dim);
      if (query < sequence.live_queries) ++live_count_;
      if (++member == group) {
        member = 0;
        ++query;
      }
    }
  }

  void finish() {
    for (int row = 0; row < task_->row_count; ++row) {
      totals_[row].finish(task_->sinks, task_->outputs, {0, query_[row], head_[row]});
    }
  }

  [[nodiscard]] const AttentionProblem& problem() const { return *problem_; }

  // The rows from this one on lie past q_lens. They see no key, and their queries are never read.
  [[nodiscard]] int live_count() const { return live_count_; }

  // Windows only move forward from row to row, so the first and last rows bound the others.
  [[nodiscard]] KeyRange seen_by_any(int first_row, int count) const {
    return {first_key_[first_row], end_key_[first_row + count - 1]};
  }
  [[nodiscard]] KeyRange seen_by_all(int first_row, int count) const {
    return {first_key_[first_row + count - 1], end_key_[first_row]};
  }
  [[nodiscard]] const int* first_keys() const { return first_key_; }
  [[nodiscard]] const int* end_keys() const { return end_key_; }

  void load_query(int row, float* target) const {
    convert_row(problem_->q, query_index(row), problem_->head_dim, target);
  }

  // Where a key of the task's KV head starts in k or v, in elements.
  [[nodiscard]] std::int64_t key_offset(const Rows& k_or_v, int key) const {
    const Sequence& sequence = task_->sequence;
    return offset_of(k_or_v.strides,
                     {sequence.kv_batch, sequence.keys.first + key, task_->kv_head});
  }

  FOVEAL_INLINE void prefetch_key(int key) const {
    prefetch_row(problem_->k, key_offset(problem_->k, key), problem_->head_dim);
    prefetch_row(problem_->v, key_offset(problem_->v, key), problem_->value_dim);
  }

  [[nodiscard]] bool has_mask() const { return problem_->mask.data != nullptr; }

  // What the mask adds to a row's scores, to a whole number of vectors.
  void load_bias(int row, KeyRange keys, float* bias, MaskEffect& effect) const {
    const ElementMask& mask = problem_->mask;
    const std::int64_t stride = mask.key_stride;
    const std::int64_t start = offset_of(mask.strides, query_index(row)) + keys.first * stride;
    const auto convert = [&](const auto* data) {
      MaskEffect seen = effect;
      for (int at = 0; at < keys.size(); at += kLanes) {
        const int count = smaller(kLanes, keys.size() - at);
        const auto* source = data + start + at * stride;
        const Floats x =
            stride == 1 && count == kLanes ? load(source) : gather(source, stride, count);
        const Ints real = counting_from(0) < count;
        seen.shows |= real & (x != -kInfinity);
        seen.changes |= real & (x != 0);
        store(bias + at, x);
      }
      effect = seen;
    };
    if (mask.dtype == DType::boolean) {
      convert(static_cast<const Visibility*>(mask.data));
    } else {
      with_typed(mask.data, mask.dtype, convert);
    }
  }

  // Maxima pass over NaN scores, so a row of only those would look empty but for its sum.
  void add_span(int row, const float* acc, float max, float sum) {
    totals_[row].add(acc, __builtin_isnan(sum) ? sum : max, sum);
  }

 private:
  [[nodiscard]] RowIndex query_index(int row) const {
    return {task_->sequence.q_batch, task_->sequence.rows.first + query_[row], head_[row]};
  }

  const AttentionProblem* problem_;
  const AttentionTask* task_;
  int live_count_;
  int query_[kMaxTaskRows];
  int head_[kMaxTaskRows];
  int first_key_[kMaxTaskRows];
  int end_key_[kMaxTaskRows];
  RowTotal totals_[kMaxTaskRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
