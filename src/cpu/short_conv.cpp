// Cuts the convolution into tasks: a strip of channels along a run. The cut does not depend on the
// number of threads, so neither do the gradients' sums.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/arithmetic.h"
#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "core/tile_slots.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/short_conv_task.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

constexpr std::int64_t kLeastRunUnits = 128;
constexpr std::int64_t kMostRuns = 128;

// An element takes about as long as this many multiply-adds.
constexpr double kElementCost = 32;

class ConvPlan {
 public:
  explicit ConvPlan(const ShortConvProblem& problem)
      : channels_(problem.channels), strips_(ceil_div(problem.channels, kConvStripChannels)) {
    const std::int64_t units = units_of(problem);
    const std::int64_t run_units = std::max(kLeastRunUnits, ceil_div(units, kMostRuns));
    threads_ = threads_for(kElementCost * static_cast<double>(units) * problem.channels);
    for (std::int64_t begin = 0; begin < units; begin += run_units) {
      Run& run = runs_.emplace_back();
      const int sequence = last_start_by(begin, problem.sequences,
                                         [&](int index) { return first_unit_of(problem, index); });
      walk_run(
          problem, {begin, begin + run_units}, sequence,
          [&](const ConvPiece& piece) { run.pieces.push_back(piece); },
          [&](int token) { run.unowned.push_back(token); });
    }
  }

  [[nodiscard]] int runs() const { return static_cast<int>(runs_.size()); }
  [[nodiscard]] int strips() const { return strips_; }

  [[nodiscard]] ConvStrip strip(int index) const {
    const int first = index * kConvStripChannels;
    return {first, std::min(kConvStripChannels, channels_ - first)};
  }

  // Calls `function(task, strip_idx, run_idx)`.
  template <class Function>
  void for_each_task(Function function) const {
    parallel_for(std::int64_t{runs()} * strips_, threads_, [&](std::int64_t index) {
      const auto run_idx = static_cast<int>(index / strips_);
      const auto strip_idx = static_cast<int>(index % strips_);
      const Run& run = runs_[static_cast<std::size_t>(run_idx)];
      function(ConvTask{strip(strip_idx), run.pieces.data(), run.pieces.size(), run.unowned.data(),
                        run.unowned.size()},
               strip_idx, run_idx);
    });
  }

 private:
  struct Run {
    std::vector<ConvPiece> pieces;
    std::vector<int> unowned;
  };

  int channels_;
  int strips_;
  int threads_ = 1;
  std::vector<Run> runs_;
};

}  // namespace

void short_conv(const ShortConvProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  with_scratch("short_conv", [&] {
    ConvPlan(problem).for_each_task([&](const ConvTask& task, int /*strip_idx*/, int /*run_idx*/) {
      kernels.short_conv(problem, task);
    });
  });
}

void short_conv_backward(const ShortConvBackwardProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  with_scratch("short_conv_backward", [&] {
    const ConvPlan plan(problem.conv);
    std::vector<ConvTerms> sums(
        static_cast<std::size_t>(std::int64_t{plan.strips()} * plan.runs()));
    const auto sums_of = [&](int strip_idx) {
      return sums.data() + std::int64_t{strip_idx} * plan.runs();
    };
    plan.for_each_task([&](const ConvTask& task, int strip_idx, int run_idx) {
      kernels.short_conv_backward(problem, task, sums_of(strip_idx)[run_idx]);
    });
    for (int strip_idx = 0; strip_idx < plan.strips(); ++strip_idx) {
      kernels.store_conv_sums(problem, plan.strip(strip_idx), sums_of(strip_idx), plan.runs());
    }
  });
}

}  // namespace foveal::cpu
