// The backward pass of Video Sparse Attention, in shares of query tiles (see key_gradients.h). A
// share's sums have a row for each key, and after those one for each key tile's mean. Roundings in
// the coarse branch pass gradients on unchanged.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/fine_recovery.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/key_gradients.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"
#include "cpu/video_parts.h"

namespace foveal::cpu {
namespace {

void add_scaled(float* target, const float* addend, float factor, int width) {
  for (int at = 0; at < width; ++at) target[at] += factor * addend[at];
}

// Differentiates one query tile of one head at a time.
class TileGradients {
 public:
  TileGradients(const VideoBackwardProblem& problem, const BackwardProblem& fine,
                const KeyTiles& key_tiles, const Kernels& kernels)
      : problem_(problem),
        fine_problem_(fine),
        key_tiles_(key_tiles),
        kernels_(kernels),
        width_(fine.attention.head_dim),
        pitch_(round_up(width_, kMaxLanes)),
        tile_(problem.video, key_tiles, kernels),
        fine_(static_cast<std::size_t>(pitch_ * problem.video.queries.volume)),
        d_q_(fine_.size()),
        d_out_(pitch_),
        gate_(pitch_, 1),
        d_coarse_(width_),
        d_mean_(width_),
        weights_(problem.video.keys.count) {}

  void run(int batch, int tile, int head, KeyGradients& sums) {
    tile_.start(batch, tile, head);
    const bool lost = is_lost(split_branches());
    const Strides by_slot{.token = pitch_};
    for (const AttentionTask& task :
         tile_.fine_tasks({.out = {fine_.data(), DType::float32, by_slot}})) {
      if (lost)
        kernels_.attend(fine_problem_.attention, task, thread_workspace(kernels_.workspace_bytes));
      kernels_.attend_backward(fine_problem_,
                               {task, {d_q_.data(), DType::float32, by_slot}, sums.sums()},
                               thread_workspace(kernels_.backward_workspace_bytes));
    }
    differentiate_coarse(sums);

    const int real = tile_.real_queries();
    for (int slot = 0; slot < tile_.queries().count; ++slot) {
      float* d_q = d_q_.data() + slot * pitch_;
      if (slot < real) add_scaled(d_q, d_mean_.data(), 1 / static_cast<float>(real), width_);
      kernels_.store_row(problem_.gradients.q, row_of(slot), width_, d_q);
    }
  }

 private:
  [[nodiscard]] RowIndex row_of(int slot) const {
    const TileTokens& queries = tile_.queries();
    return {queries.batch, queries.tokens[slot], queries.head};
  }

  // Finds the fine stage's output and the coarse output's gradient, and writes the gate's.
  // Returns the sum of `rounding_excess`.
  float split_branches() {
    const Rows& kept = problem_.video.fine;
    float excess = 0;
    const Rows& gate = problem_.video.gate;
    const float* coarse = tile_.coarse().data();
    std::ranges::fill(d_coarse_, 0);
    for (int slot = 0; slot < tile_.queries().count; ++slot) {
      const RowIndex row = row_of(slot);
      float* fine = fine_.data() + slot * pitch_;
      kernels_.load_row(kept.data != nullptr ? kept : fine_problem_.attention.outputs.out, row,
                        width_, fine);
      kernels_.load_row(problem_.d_out, row, width_, d_out_.data());
      if (gate.data != nullptr) kernels_.load_row(gate, row, width_, gate_.data());
      for (int at = 0; at < width_; ++at) {
        const float out = fine[at];
        if (kept.data == nullptr) fine[at] -= gate_[at] * coarse[at];
        if (d_out_[at] != 0) {  // padding may hold NaN
          d_coarse_[at] += d_out_[at] * gate_[at];
          excess += rounding_excess(d_out_[at], out, fine[at]);
        }
        d_out_[at] *= coarse[at];
      }
      if (problem_.d_gate.data != nullptr)
        kernels_.store_row(problem_.d_gate, row, width_, d_out_.data());
    }
    return excess;
  }

  // Attention's backward pass for one query, the tile's mean.
  void differentiate_coarse(KeyGradients& sums) {
    const AttentionProblem& attention = fine_problem_.attention;
    const TileTokens& queries = tile_.queries();
    const int kv_head = queries.head / (attention.heads / attention.kv_heads);
    const float* key_mean = key_tiles_.keys(queries.batch, kv_head);
    const float* value_mean = key_tiles_.values(queries.batch, kv_head);
    const float* coarse = tile_.coarse().data();

    const float largest = std::ranges::max(tile_.scores());
    std::ranges::transform(tile_.scores(), weights_.begin(), [&](float score) {
      return score == -kInfinity ? 0 : std::exp(score - largest);
    });
    const auto total = static_cast<float>(std::accumulate(weights_.begin(), weights_.end(), 0.0));

    std::ranges::fill(d_mean_, 0);
    for (int tile = 0; tile < std::ssize(weights_);
         ++tile, key_mean += width_, value_mean += width_) {
      if (weights_[tile] == 0) continue;
      const float weight = weights_[tile] / total;
      float d_weight = 0;
      for (int at = 0; at < width_; ++at) d_weight += d_coarse_[at] * (value_mean[at] - coarse[at]);
      const float d_score = weight * d_weight * attention.options.scale;
      add_scaled(d_mean_.data(), key_mean, d_score, width_);
      add_scaled(sums.d_k(attention.kv_tokens + tile), tile_.mean().data(), d_score, width_);
      add_scaled(sums.d_v(attention.kv_tokens + tile), d_coarse_.data(), weight, width_);
    }
  }

  const VideoBackwardProblem& problem_;
  const BackwardProblem& fine_problem_;
  const KeyTiles& key_tiles_;
  const Kernels& kernels_;
  int width_;
  std::int64_t pitch_;
  QueryTile tile_;
  std::vector<float> fine_;  // like d_q_, a row for each slot
  std::vector<float> d_q_;
  std::vector<float> d_out_;
  std::vector<float> gate_;
  std::vector<float> d_coarse_;
  std::vector<float> d_mean_;
  std::vector<float> weights_;
};

// A mean's gradient goes to its tile's real tokens, in equal parts.
void spread_means(const VideoProblem& video, KeyGradients& sums) {
  for (int tile = 0; tile < video.keys.count; ++tile) {
    const TileBox box = video.keys.box(tile);
    for (int slot = 0; slot < box.size; ++slot) {
      sums.add_row(box.token(slot), video.attention.kv_tokens + tile,
                   1 / static_cast<float>(box.size));
    }
  }
}

void run(const VideoBackwardProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const VideoProblem& video = problem.video;
  const AttentionProblem& attention = video.attention;
  const BackwardProblem fine{
      .attention = attention, .d_out = problem.d_out, .gradients = problem.gradients};
  const KeyTiles key_tiles(video, kernels);

  const int group = attention.heads / attention.kv_heads;
  const std::int64_t tiles = std::int64_t{video.queries.count} * group;
  const int shares =
      share_count(attention, std::int64_t{attention.q_tokens} * group,
                  static_cast<double>(attention.blocks.list_length) / video.keys.count);
  std::vector<ShareTotal> totals(static_cast<std::size_t>(attention.batch) * attention.kv_heads);
  const auto run_share = [&](std::int64_t index) {
    const auto share = static_cast<int>(index % shares);
    const auto kv_head = static_cast<int>(index / shares % attention.kv_heads);
    const auto batch = static_cast<int>(index / shares / attention.kv_heads);
    KeyGradients sums(attention, {0, attention.kv_tokens + video.keys.count});
    TileGradients gradients(problem, fine, key_tiles, kernels);
    for (std::int64_t at = tiles * share / shares; at < tiles * (share + 1) / shares; ++at) {
      gradients.run(batch, static_cast<int>(at / group),
                    kv_head * group + static_cast<int>(at % group), sums);
    }
    if (auto whole = totals[index / shares].hand_in(share, shares, std::move(sums))) {
      spread_means(video, *whole);
      whole->store(kernels, fine, {batch, 0, kv_head}, attention.kv_tokens);
    }
  };
  parallel_for(std::ssize(totals) * shares, threads_for(kBackwardCost * multiply_adds_of(video)),
               run_share);
}

}  // namespace

void video_sparse_attention_backward(const VideoBackwardProblem& problem) {
  with_scratch("video_sparse_attention_backward", [&] { run(problem); });
}

}  // namespace foveal::cpu
