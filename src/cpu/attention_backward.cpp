// Cuts the backward pass of attention into shares of rows (see key_gradients.h), and those into
// tasks.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/attention_tasks.h"
#include "cpu/block_tasks.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/key_gradients.h"
#include "cpu/mask_gradient.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr std::int64_t kTaskRows = kMaxTaskRows;

// Some of the tasks of one sequence and KV head.
struct Share {
  int sequence_idx;
  int kv_head;
  int index;
  int count;
  std::int64_t first_task;
  std::int64_t end_task;
};

class Plan {
 public:
  explicit Plan(const BackwardProblem& problem)
      : problem_(problem),
        attention_(problem.attention),
        kernels_(chosen_kernels()),
        group_(attention_.heads / attention_.kv_heads),
        totals_(static_cast<std::size_t>(attention_.batch) * attention_.kv_heads) {
    if (attention_.blocks.present() && attention_.q_tokens > 0) bands_.emplace(attention_);
    for (int index = 0; index < attention_.batch; ++index) add_shares(index);
  }

  void run() {
    parallel_for(std::ssize(shares_), threads_for(kBackwardCost * multiply_adds_),
                 [this](std::int64_t index) { run_share(shares_[index]); });
  }

 private:
  // Later rows go first, because a causal mask gives them more keys.
  void add_shares(int sequence_idx) {
    const Sequence sequence = attention_.sequence(sequence_idx);
    const std::int64_t rows = std::int64_t{sequence.rows.count} * group_;
    const std::int64_t tasks = bands_ ? bands_->group_tasks : ceil_div(rows, kTaskRows);
    const double keys = sequence.keys.count + 1;
    const double density = bands_ ? std::min(keys_per_row(attention_) / keys, 1.0) : 1;
    const auto count = static_cast<int>(
        std::clamp<std::int64_t>(tasks, 1, share_count(attention_, rows, density)));
    multiply_adds_ += (static_cast<double>(rows) * density + kKeyReadRows) * keys *
                      attention_.kv_heads * (attention_.head_dim + attention_.value_dim);
    for (int kv_head = 0; kv_head < attention_.kv_heads; ++kv_head) {
      for (int index = 0; index < count; ++index) {
        shares_.push_back({sequence_idx, kv_head, index, count, tasks * (count - 1 - index) / count,
                           tasks * (count - index) / count});
      }
    }
  }

  void run_share(const Share& share) {
    const Sequence sequence = attention_.sequence(share.sequence_idx);
    // These include the keys past kv_lens, whose sums stay zero.
    const TokenRange tokens =
        token_range(attention_.cu_seqlens_k, share.sequence_idx, attention_.kv_tokens);
    KeyGradients sums(attention_,
                      share.index == 0 ? TokenRange{0, tokens.count} : keys_of(share, sequence));
    const Rows d_q = moved_to(problem_.gradients.q, sequence.q_batch, sequence.rows.first);
    const auto attend = [&](const AttentionTask& task) {
      kernels_.attend_backward(problem_, {task, d_q, sums.sums()},
                               thread_workspace(kernels_.backward_workspace_bytes));
    };
    if (bands_) {
      attend_blocks(share, *bands_, attend);
    } else {
      for (std::int64_t task = share.first_task; task < share.end_task; ++task) {
        attend(dense_task(share, sequence, task));
      }
    }

    ShareTotal& total =
        totals_[std::int64_t{share.sequence_idx} * attention_.kv_heads + share.kv_head];
    if (auto whole = total.hand_in(share.index, share.count, std::move(sums))) {
      whole->store(kernels_, problem_, {sequence.kv_batch, tokens.first, share.kv_head},
                   tokens.count);
    }
  }

  // The keys that a share's rows may see.
  [[nodiscard]] TokenRange keys_of(const Share& share, const Sequence& sequence) const {
    if (bands_) return {0, sequence.keys.count};
    const auto first = static_cast<int>(share.first_task * kTaskRows / group_);
    const auto last = static_cast<int>((share.end_task * kTaskRows - 1) / group_);
    return keys_in_window(attention_, sequence, {first, last + 1 - first});
  }

  [[nodiscard]] AttentionTask dense_task(const Share& share, const Sequence& sequence,
                                         std::int64_t index) const {
    const std::int64_t rows = std::int64_t{sequence.rows.count} * group_;
    return {.sequence = sequence,
            .sequence_idx = share.sequence_idx,
            .first_head = share.kv_head * group_,
            .group = group_,
            .first_row = index * kTaskRows,
            .row_count = static_cast<int>(std::min(kTaskRows, rows - index * kTaskRows)),
            .peer_rows = rows,
            .keys = {0, sequence.keys.count},
            .outputs = moved_to(attention_.outputs, sequence.q_batch, sequence.rows.first)};
  }

  void attend_blocks(const Share& share, const Bands& bands,
                     const std::function<void(const AttentionTask&)>& attend) const {
    BlockTasks tasks(attention_, bands);
    for (int member = 0; member < group_; member += bands.group) {
      for (std::int64_t task = share.first_task; task < share.end_task; ++task) {
        tasks.cut(share.sequence_idx, share.kv_head * group_ + member, task, attend);
      }
    }
  }

  const BackwardProblem& problem_;
  const AttentionProblem& attention_;
  const Kernels& kernels_;
  int group_;
  std::optional<Bands> bands_;
  std::vector<Share> shares_;
  std::vector<ShareTotal> totals_;
  double multiply_adds_ = 0;
};

// Packed tokens before the first offset and after the last belong to no sequence.
void clear_unowned(const Rows& gradient, RowsShape shape, const IndexVector& offsets, int batch) {
  if (!offsets.present()) return;
  const int bytes = size_of(gradient.dtype);
  const auto clear = [&](int first, int end) {
    for (int token = first; token < end; ++token) {
      for (int head = 0; head < shape.heads; ++head) {
        std::memset(
            static_cast<char*>(gradient.data) + gradient.strides.offset(0, token, head) * bytes, 0,
            static_cast<std::size_t>(shape.width) * bytes);
      }
    }
  };
  clear(0, offsets.clamped(0, 0, shape.tokens));
  clear(offsets.clamped(batch, 0, shape.tokens), shape.tokens);
}

}  // namespace

void attention_backward(const BackwardProblem& problem) {
  const AttentionProblem& attention = problem.attention;
  const InputGradients& gradients = problem.gradients;
  with_scratch("attention_backward", [&] {
    const RowsShape shape = attention.out_shape();
    const RowsShape scalars{shape.batch, shape.tokens, shape.heads, 1};
    BackwardProblem with_shares = problem;
    std::vector<float> sink_shares;
    if (problem.d_sinks != nullptr) {
      sink_shares.assign(scalars.rows(), std::numeric_limits<float>::quiet_NaN());
      with_shares.sink_shares = {sink_shares.data(), scalars.contiguous_strides()};
    }
    Plan(with_shares).run();
    if (problem.d_mask.data != nullptr) find_mask_gradient(problem);
    clear_unowned(gradients.q, attention.q_shape(), attention.cu_seqlens_q, attention.batch);
    clear_unowned(gradients.k, attention.k_shape(), attention.cu_seqlens_k, attention.batch);
    clear_unowned(gradients.v, attention.v_shape(), attention.cu_seqlens_k, attention.batch);
    if (problem.d_sinks == nullptr) return;
    const Kernels& kernels = chosen_kernels();
    parallel_for(attention.heads,
                 threads_for(kKeyReadRows * static_cast<double>(shape.rows()) * shape.width),
                 [&](std::int64_t head) {
                   problem.d_sinks[head] =
                       kernels.sink_gradient(with_shares, static_cast<int>(head));
                 });
  });
}

}  // namespace foveal::cpu
