// Takes the rows (a token and a head each) in waves whose scores fit a fixed scratch. All threads
// score a wave, and then rank it.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/block_scores.h"
#include "core/paged_problem.h"
#include "cpu/attention_tasks.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/request_pages.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr std::size_t kWaveScores = std::size_t{1} << 21;
constexpr int kTaskBlocks = 32;

// Ranking a score takes about as long as this many multiply-adds.
constexpr double kRankCost = 100;

int visible_blocks(const ScoreRow& row) { return ceil_div(row.end_key, kListBlockKeys); }

// Writes rows' outputs, from their scores.
class Ranker {
 public:
  Ranker(const SelectProblem& problem, std::span<const ScoreRow> rows)
      : problem_(problem), rows_(rows) {}

  void run(std::int64_t index) {
    const ScoreRow& row = rows_[static_cast<std::size_t>(index)];
    const bool computed = problem_.q.data != nullptr;
    const std::int64_t start = problem_.scores_strides.offset(0, row.token, row.head);
    const int count = visible_blocks(row);
    candidates_.clear();
    for (int block = 0; block < count; ++block) {
      const std::int64_t place = start + block * problem_.score_stride;
      const float raw = computed ? row.scores[block] : problem_.scores[place];
      const float score = forced_score(problem_, raw, block, count);
      if (computed && problem_.scores != nullptr) {
        problem_.scores[place] = problem_.stores_forced_scores ? score : raw;
      }
      candidates_.emplace_back(-(std::isnan(score) ? kNanScore : score), block);
    }
    if (problem_.blocks != nullptr) write_list(row);
  }

 private:
  void write_list(const ScoreRow& row) {
    const int live = std::min(problem_.topk, static_cast<int>(candidates_.size()));
    std::ranges::partial_sort(candidates_, candidates_.begin() + live);
    std::int32_t* list = problem_.blocks + problem_.blocks_strides.offset(0, row.token, row.head);
    for (int entry = 0; entry < problem_.topk; ++entry) {
      list[entry * problem_.entry_stride] = entry < live ? candidates_[entry].second : -1;
    }
  }

  const SelectProblem& problem_;
  std::span<const ScoreRow> rows_;
  std::vector<std::pair<float, int>> candidates_;  // the negated score, and the block
};

class Waves {
 public:
  explicit Waves(const SelectProblem& problem) : problem_(problem), kernels_(chosen_kernels()) {}

  void add(const Request& request, const int* pages) {
    const std::int64_t count = std::int64_t{request.rows.count} * problem_.heads;
    for (std::int64_t first = 0; first < count; first += kMaxTaskRows) {
      const std::size_t first_row = rows_.size();
      for (std::int64_t row = first; row < std::min(first + kMaxTaskRows, count); ++row) {
        const auto index = static_cast<int>(row / problem_.heads);
        rows_.push_back({.token = request.rows.first + index,
                         .head = static_cast<int>(row % problem_.heads),
                         .end_key = request.key_end(index)});
        score_count_ += visible_blocks(rows_.back());
      }
      tiles_.push_back({first_row, static_cast<int>(rows_.size() - first_row), pages});
      if (score_count_ >= kWaveScores) finish();
    }
  }

  void finish() {
    if (problem_.q.data != nullptr) score();
    parallel_for_workers(std::ssize(rows_),
                         threads_for(kRankCost * static_cast<double>(score_count_)),
                         [this] { return Ranker(problem_, rows_); });
    rows_.clear();
    tiles_.clear();
    score_count_ = 0;
  }

 private:
  // Rows of one request that share their reading of keys.
  struct Tile {
    std::size_t first_row;
    int row_count;
    const int* pages;
  };

  void score() {
    scores_.resize(score_count_);
    float* next = scores_.data();
    for (ScoreRow& row : rows_) row.scores = std::exchange(next, next + visible_blocks(row));

    std::vector<ScoreTask> tasks;
    double row_blocks = 0;
    for (const Tile& tile : tiles_) {
      const ScoreRow* rows = &rows_[tile.first_row];
      const int blocks = visible_blocks(rows[tile.row_count - 1]);
      for (int first = 0; first < blocks; first += kTaskBlocks) {
        tasks.push_back(
            {rows, tile.row_count, {first, std::min(kTaskBlocks, blocks - first)}, tile.pages});
      }
      row_blocks += static_cast<double>(tile.row_count + kKeyReadRows) * blocks;
    }
    const int threads = threads_for(row_blocks * kListBlockKeys * problem_.head_dim);
    parallel_for(std::ssize(tasks), threads, [&](std::int64_t index) {
      kernels_.score_blocks(problem_, tasks[static_cast<std::size_t>(index)],
                            thread_workspace(kernels_.score_workspace_bytes));
    });
  }

  const SelectProblem& problem_;
  const Kernels& kernels_;
  std::vector<ScoreRow> rows_;
  std::vector<Tile> tiles_;
  std::size_t score_count_ = 0;
  std::vector<float> scores_;
};

}  // namespace

void select_blocks(const SelectProblem& problem) {
  with_scratch("select_blocks", [&] {
    const std::vector<RequestPages> requests = requests_of(problem.batch);
    Waves waves(problem);
    for (const RequestPages& entry : requests) waves.add(entry.request, entry.pages.data());
    for (const TokenRange rows : padding_of(problem.batch)) waves.add({.rows = rows}, nullptr);
    waves.finish();
  });
}

}  // namespace foveal::cpu
