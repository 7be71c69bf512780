// Takes the tokens in waves whose scores fit a fixed scratch. All threads score a wave, and then
// rank it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/geometry.h"
#include "core/token_problem.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/request_pages.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr std::size_t kWaveScores = std::size_t{1} << 21;
constexpr int kTaskKeys = 1024;

// Ranking a score takes about as long as this many multiply-adds.
constexpr double kRankCost = 200;

struct Token {
  int index = 0;
  int request_idx = 0;
  Span keys{};
  float* scores = nullptr;  // from its first key
};

bool beats(float score, float other) {
  return score > other || (std::isnan(other) && !std::isnan(score));
}

class Ranker {
 public:
  Ranker(const TokenProblem& problem, std::span<const Token> tokens)
      : problem_(problem), tokens_(tokens) {}

  void run(std::int64_t index) {
    const Token& token = tokens_[static_cast<std::size_t>(index)];
    const int topk = problem_.topk;
    std::int32_t* const list = problem_.lists + token.index * problem_.list_stride;
    const auto write = [&](int entry, int key) { list[entry * problem_.entry_stride] = key; };
    if (token.keys.end <= topk) {
      for (int entry = 0; entry < topk; ++entry) write(entry, entry < token.keys.end ? entry : -1);
      return;
    }
    sorted_.assign(token.scores, token.scores + token.keys.end);
    const auto last = sorted_.begin() + (topk - 1);
    std::ranges::nth_element(sorted_, last, beats);
    const float cut = *last;
    auto ties = 1 + std::count_if(sorted_.begin(), last, [&](float x) { return !beats(x, cut); });
    int entry = 0;
    for (int key = 0; entry < topk; ++key) {
      const float score = token.scores[key];
      if (beats(score, cut) || (!beats(cut, score) && ties-- > 0)) write(entry++, key);
    }
  }

 private:
  const TokenProblem& problem_;
  std::span<const Token> tokens_;
  std::vector<float> sorted_;
};

class Waves {
 public:
  explicit Waves(const TokenProblem& problem) : problem_(problem), kernels_(chosen_kernels()) {}

  void add(const Token& token) {
    tokens_.push_back(token);
    score_count_ += scored_keys(token);
    if (score_count_ >= kWaveScores) finish();
  }

  void finish() {
    score();
    if (problem_.lists != nullptr) {
      parallel_for_workers(std::ssize(tokens_),
                           threads_for(kRankCost * static_cast<double>(score_count_)),
                           [this] { return Ranker(problem_, tokens_); });
    }
    tokens_.clear();
    score_count_ = 0;
  }

 private:
  [[nodiscard]] int scored_keys(const Token& token) const {
    return token.keys.size() > problem_.topk ? token.keys.size() : 0;
  }

  void score() {
    if (problem_.lists != nullptr) scores_.resize(score_count_);
    float* next = scores_.data();
    std::vector<std::pair<const Token*, int>> tasks;  // and how many of its keys come before
    for (Token& token : tokens_) {
      const int count = scored_keys(token);
      if (count == 0) continue;
      token.scores = problem_.lists != nullptr
                         ? std::exchange(next, next + count)
                         : problem_.scores +
                               (problem_.score_offset(token.index, token.keys) + token.keys.begin);
      for (int done = 0; done < count; done += kTaskKeys) tasks.emplace_back(&token, done);
    }
    const double products = static_cast<double>(score_count_) * problem_.heads;
    parallel_for(std::ssize(tasks), threads_for(products * kIndexChannels), [&](std::int64_t task) {
      const auto [token, done] = tasks[static_cast<std::size_t>(task)];
      score_keys(*token, done);
    });
  }

  void score_keys(const Token& token, int done) const {
    const int count = std::min(kTaskKeys, token.keys.size() - done);
    std::array<RowIndex, kTaskKeys> places{};
    for (int i = 0; i < count; ++i) {
      const int key = token.keys.begin + done + i;
      places[i] = {problem_.page_of(token.request_idx, key), problem_.keys.batch.slot_of(key), 0};
    }
    kernels_.score_tokens(problem_, {token.index, places.data(), count, token.scores + done},
                          thread_workspace(kernels_.token_workspace_bytes));
  }

  const TokenProblem& problem_;
  const Kernels& kernels_;
  std::vector<Token> tokens_;
  std::size_t score_count_ = 0;
  std::vector<float> scores_;
};

}  // namespace

void select_tokens(const TokenProblem& problem) {
  with_scratch("select_tokens", [&] {
    Waves waves(problem);
    for (int index = 0; index < problem.keys.batch.requests; ++index) {
      const auto [first, count] = problem.keys.query_rows(index);
      for (int row = 0; row < count; ++row) {
        waves.add({first + row, index, problem.visible_keys(index, first + row, row)});
      }
    }
    for (const auto [first, count] : padding_of(problem.keys.batch)) {
      for (int row = 0; row < count; ++row) waves.add({.index = first + row});
    }
    waves.finish();
  });
}

}  // namespace foveal::cpu
