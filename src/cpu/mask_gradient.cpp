// The gradient of an additive mask takes a pass of its own, since it sums over other axes than d_k
// and d_v. The cuts follow from the shapes, so results do not depend on the threads.
#include "cpu/mask_gradient.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/mask_gradient.h"
#include "cpu/attention_tasks.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// With fewer units than this, several tasks share each one's steps.
constexpr int kFewestTasks = 32;

class Plan {
 public:
  explicit Plan(const BackwardProblem& problem)
      : problem_(problem),
        attention_(problem.attention),
        kernels_(chosen_kernels()),
        tiles_(problem, kMaxTaskRows, std::max(attention_.kv_tokens, 1)),
        splits_(std::max(std::min(kFewestTasks / tiles_.units.count(), tiles_.steps.count()), 1)),
        size_(tiles_.extents.product()),
        sums_(static_cast<std::size_t>(splits_ * size_)) {}

  void run() {
    const int threads =
        threads_for(static_cast<double>(attention_.q_shape().rows()) * attention_.kv_tokens *
                    (attention_.head_dim + attention_.value_dim));
    parallel_for(std::int64_t{tiles_.units.count()} * splits_, threads, [this](std::int64_t index) {
      add_steps(static_cast<int>(index / splits_), index % splits_);
    });
    parallel_for(size_ / tiles_.extents.key, threads, [this](std::int64_t line) { store(line); });
  }

 private:
  void add_steps(int unit, std::int64_t split) {
    const ScoreAxes origin = tiles_.units.first_of(unit);
    const ScoreAxes& extents = tiles_.extents;
    const MaskSums sums{.data = sums_.data() + split * size_ + extents.offset(origin),
                        .query_stride = extents.query > 1 ? extents.key : 0,
                        .key_stride = extents.key > 1 ? 1 : 0};
    const std::int64_t steps = tiles_.steps.count();
    for (auto step = steps * split / splits_; step < steps * (split + 1) / splits_; ++step) {
      const AttentionTask task = task_at(tiles_.steps.first_of(static_cast<int>(step), origin));
      kernels_.attend_backward(problem_, {.attention = task, .mask_sums = sums},
                               thread_workspace(kernels_.backward_workspace_bytes));
    }
  }

  [[nodiscard]] AttentionTask task_at(const ScoreAxes& first) const {
    const Sequence sequence = attention_.sequence(first.batch);
    return {.sequence = sequence,
            .sequence_idx = first.batch,
            .first_head = first.head,
            .group = 1,
            .first_row = first.query,
            .row_count = std::min(kMaxTaskRows, attention_.q_tokens - first.query),
            .peer_rows = attention_.q_tokens,
            .keys = {0, sequence.keys.count},
            .outputs = moved_to(attention_.outputs, first.batch, 0)};
  }

  void store(std::int64_t line) {
    const ScoreAxes& extents = tiles_.extents;
    float* const total = sums_.data() + line * extents.key;
    for (int split = 1; split < splits_; ++split) {
      for (int key = 0; key < extents.key; ++key) total[key] += total[split * size_ + key];
    }
    const std::int64_t plane = line / extents.query;
    const RowIndex row{static_cast<int>(plane / extents.head),
                       static_cast<int>(line % extents.query),
                       static_cast<int>(plane % extents.head)};
    kernels_.store_mask_row(problem_.d_mask, row, extents.key, total);
  }

  const BackwardProblem& problem_;
  const AttentionProblem& attention_;
  const Kernels& kernels_;
  MaskGradientTiles tiles_;
  int splits_;
  std::int64_t size_;
  std::vector<float> sums_;
};

}  // namespace

void find_mask_gradient(const BackwardProblem& problem) { Plan(problem).run(); }

}  // namespace foveal::cpu
