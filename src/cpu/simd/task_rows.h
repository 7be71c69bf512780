// The rows of an attention task: where each one lies, which keys it sees, and its result so far.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/dropout.h"
#include "core/geometry.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/row_total.h"
#include "cpu/simd/softmax.h"

namespace foveal::cpu::FOVEAL_ISA {

// Sums are taken in three levels (a tile of keys, a span of tiles, the row's total), so that their
// rounding errors do not grow with the length. Tiles and spans start at multiples of their size,
// so that a row's sums do not depend on the rows that share its task.
inline constexpr int kTileKeys = 64;
inline constexpr int kSpanKeys = 64 * kTileKeys;

// Keys as the task numbers them: places in its list, if it has one.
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

// The rows of one head of K or V, by the task's numbers. Kernels find a key only through this.
struct KeyRows {
  const char* data;
  Strides stride_bytes;
  int row_bytes;
  int width;
  const int* tokens;
  const int* pages;
  Divisor page_slots;
  Scales scales;  // absent unless they vary by key

  [[nodiscard]] FOVEAL_INLINE int token_of(int key) const {
    return tokens != nullptr ? tokens[key] : key;
  }

  [[nodiscard]] FOVEAL_INLINE std::int64_t offset(const Strides& strides, int key) const {
    const int token = token_of(key);
    if (pages == nullptr) return token * strides.token;
    return pages[token / page_slots] * strides.batch + token % page_slots * strides.token;
  }

  template <class T>
  [[nodiscard]] FOVEAL_INLINE const T* row(int key) const {
    return reinterpret_cast<const T*>(data + offset(stride_bytes, key));
  }

  [[nodiscard]] FOVEAL_INLINE float scale(int key) const {
    return scales.data != nullptr ? scales.data[offset(scales.strides, key)] : 1;
  }

  // For a vector of keys from `first`. The last before `end` stands in for later ones.
  [[nodiscard]] FOVEAL_INLINE Floats scales_from(int first, int end) const {
    Floats result{};
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = scale(smaller(first + lane, end - 1));
    return result;
  }

  FOVEAL_INLINE void prefetch(int key) const { prefetch_row(row<char>(key), row_bytes); }
};

// What the mask does to some scores.
struct MaskEffect {
  Ints shows{};
  Ints changes{};

  FOVEAL_INLINE void note(Floats bias, int count) {
    const Ints real = counting_from(0) < count;
    shows |= real & (bias != -kInfinity);
    changes |= real & (bias != 0);
  }

  [[nodiscard]] bool hides_all() const { return !any(shows); }
  [[nodiscard]] bool changes_any() const { return any(changes); }
};

class TaskRows {
 public:
  void start(const AttentionProblem& problem, const AttentionTask& task) {
    problem_ = &problem;
    task_ = &task;
    kv_head_ = task.first_head / (problem.heads / problem.kv_heads);
    const int group = task.group;
    const Sequence& sequence = task.sequence;

    auto query = static_cast<int>(task.first_row / group);
    auto member = static_cast<int>(task.first_row % group);
    live_count_ = 0;
    for (int row = 0; row < task.row_count; ++row) {
      query_[row] = query;
      head_[row] = task.first_head + member;
      const Reach window = window_at(problem.options, sequence.q_offset + query);
      first_key_[row] = first_key_from(window.begin);
      end_key_[row] = first_key_from(window.end);
      totals_[row].clear(problem.value_dim);
      if (query < sequence.live_queries) ++live_count_;
      if (++member == group) {
        member = 0;
        ++query;
      }
    }
    if (drops()) find_dropout_words();
  }

  void finish() {
    for (int row = 0; row < task_->row_count; ++row) {
      totals_[row].finish(task_->sinks, task_->outputs, output_index(row));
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

  // Where a row lies in the problem's tensors, and in the task's outputs.
  [[nodiscard]] RowIndex query_index(int row) const {
    const int* tokens = task_->query_tokens;
    const int token = tokens != nullptr ? tokens[query_[row]] : query_[row];
    return {task_->sequence.q_batch, task_->sequence.rows.first + token, head_[row]};
  }
  [[nodiscard]] RowIndex output_index(int row) const { return {0, query_[row], head_[row]}; }

  // The scales of FP8 queries and keys both go into the query.
  void load_query(int row, float* target) const {
    const int width = problem_->head_dim;
    convert_row(problem_->q, query_index(row), width, target);
    const float scale =
        scale_of(problem_->q_scale, head_[row]) * scale_of(problem_->k_scale, kv_head_);
    if (scale == 1) return;
    for (int at = 0; at < width; at += kLanes) store(target + at, load(target + at) * scale);
  }

  [[nodiscard]] KeyRows keys() const {
    return rows_of(problem_->k, problem_->head_dim, task_->paging.k_scale);
  }
  [[nodiscard]] KeyRows values() const {
    return rows_of(problem_->v, problem_->value_dim, task_->paging.v_scale);
  }

  [[nodiscard]] bool has_bias() const { return has_mask() || problem_->options.alibi.present(); }

  // What the mask and ALiBi add to a row's scores, to a whole number of vectors.
  void load_bias(int row, KeyRange keys, float* bias, MaskEffect& effect) const {
    if (has_mask()) load_mask(row, keys, bias, effect);
    if (problem_->options.alibi.present()) add_alibi(row, keys, bias, effect);
  }

  [[nodiscard]] bool drops() const { return problem_->dropout.present(); }

  // Dropout on a vector of rows, from `first_row`, against one key.
  [[nodiscard]] FOVEAL_INLINE Floats drop_in_rows(Floats weights, int first_row, int key) const {
    return dropped(weights, read<Words>(query_words_ + first_row), key_word(key));
  }

  // The same on one row, against a vector of keys from `first`. The last before `end` stands in for
  // later ones.
  [[nodiscard]] Floats drop_in_keys(Floats weights, int row, int first, int end) const {
    Words words{};
    for (int lane = 0; lane < kLanes; ++lane)
      words[lane] = key_word(smaller(first + lane, end - 1));
    return dropped(weights, words, query_words_[row]);
  }

  // Maxima pass over NaN scores, so a row of only those would look empty but for its sum.
  void add_span(int row, const float* acc, float max, float sum) {
    totals_[row].add(acc, __builtin_isnan(sum) ? sum : max, sum,
                     scale_of(problem_->v_scale, kv_head_));
  }

 private:
  void find_dropout_words() {
    const DropoutSeed seed = problem_->dropout.seed();
    key_words_ = seed.keys();
    for (int row = 0; row < task_->row_count; ++row) {
      query_words_[row] = seed.queries(task_->sequence_idx, head_[row])[query_[row]];
    }
  }

  [[nodiscard]] FOVEAL_INLINE std::uint32_t key_word(int key) const {
    return key_words_[task_->key_tokens != nullptr ? task_->key_tokens[key] : key];
  }

  // `Dropout::keeps` for a vector, and the gain.
  [[nodiscard]] FOVEAL_INLINE Floats dropped(Floats weights, Words words,
                                             std::uint32_t other) const {
    const Dropout& dropout = problem_->dropout;
    return words * other > dropout.threshold ? weights * dropout.gain : Floats{};
  }

  // The task's first key at this position or after it, or else the end of its keys.
  [[nodiscard]] int first_key_from(std::int64_t position) const {
    int low = task_->keys.first;
    int high = low + task_->keys.count;
    const int* tokens = task_->key_tokens;
    if (tokens == nullptr) {
      return static_cast<int>(smaller<std::int64_t>(larger<std::int64_t>(position, low), high));
    }
    if (low == high || position <= tokens[low]) return low;
    if (position > tokens[high - 1]) return high;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (tokens[middle] < position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  [[nodiscard]] KeyRows rows_of(const Rows& k_or_v, int width, Scales scales) const {
    const Sequence& sequence = task_->sequence;
    const int bytes = element_bytes(k_or_v.dtype);
    const std::int64_t start =
        offset_of(k_or_v.strides, {sequence.kv_batch, sequence.keys.first, kv_head_});
    if (scales.data != nullptr) scales.data += kv_head_ * scales.strides.head;
    return {.data = static_cast<const char*>(k_or_v.data) + start * bytes,
            .stride_bytes = {k_or_v.strides.batch * bytes, k_or_v.strides.token * bytes, 0},
            .row_bytes = width * bytes,
            .width = width,
            .tokens = task_->key_tokens,
            .pages = task_->paging.pages,
            .page_slots = task_->paging.page_slots,
            .scales = scales};
  }

  [[nodiscard]] float scale_of(const Scales& scales, int head) const {
    if (scales.data == nullptr) return 1;
    return scales.data[offset_of(scales.strides, {task_->sequence_idx, 0, head})];
  }

  [[nodiscard]] bool has_mask() const {
    return problem_->mask.data != nullptr || task_->visible.words != nullptr;
  }

  void add_alibi(int row, KeyRange keys, float* bias, MaskEffect& effect) const {
    const float slope = problem_->options.alibi.at(task_->sequence_idx, head_[row]);
    const int position = static_cast<int>(task_->sequence.q_offset) + query_[row];
    const int* const listed = task_->key_tokens;
    for (int at = 0; at < keys.size(); at += kLanes) {
      Ints tokens = counting_from(keys.first + at);
      for (int lane = 0; listed != nullptr && lane < kLanes; ++lane)
        tokens[lane] = listed[smaller(tokens[lane], keys.end - 1)];
      const Floats distances = __builtin_convertvector(tokens - position, Floats);
      const Floats term = larger(distances, -distances) * -slope;
      const Floats x = has_mask() ? biased(term, load(bias + at)) : term;
      effect.note(x, keys.size() - at);
      store(bias + at, x);
    }
  }

  void load_mask(int row, KeyRange keys, float* bias, MaskEffect& effect) const {
    if (task_->visible.words != nullptr) return load_visible(row, keys, bias, effect);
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
        seen.note(x, count);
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

  void load_visible(int row, KeyRange keys, float* bias, MaskEffect& effect) const {
    static_assert(kLanes <= kMaxLanes);
    const VisibleKeys& visible = task_->visible;
    const int query = query_[row] - query_[0];
    const std::uint32_t* words =
        visible.words + query / VisibleKeys::kWordBits * visible.plane_stride + keys.first;
    const std::uint32_t bit = 1U << query % VisibleKeys::kWordBits;
    MaskEffect seen = effect;
    for (int at = 0; at < keys.size(); at += kLanes) {
      const Floats x = (read<Words>(words + at) & bit) == 0 ? splat(-kInfinity) : Floats{};
      seen.note(x, keys.size() - at);
      store(bias + at, x);
    }
    effect = seen;
  }

  const AttentionProblem* problem_;
  const AttentionTask* task_;
  int kv_head_;
  int live_count_;
  int query_[kMaxTaskRows];
  int head_[kMaxTaskRows];
  int first_key_[kMaxTaskRows];
  int end_key_[kMaxTaskRows];
  std::uint32_t query_words_[kMaxTaskRows];
  DropoutWords key_words_;
  RowTotal totals_[kMaxTaskRows];
};

}  // namespace foveal::cpu::FOVEAL_ISA
