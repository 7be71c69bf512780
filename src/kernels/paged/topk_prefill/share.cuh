// Deals a pass's work out. The runs lie end to end, each costing its edges and the load of its
// block, and every thread block takes an equal stretch: part of a long run, or many short ones.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "kernels/paged/topk_prefill/params.h"

namespace foveal::gpu::paged::topk_prefill {

class Share {
 public:
  FOVEAL_DEVICE explicit Share(const BlockParams& params)
      : runs_(params.pass.plan.runs + params.pass.plan.edges_before(params.pass.first_pack)),
        run_cost_(kRunCostInTiles * params.tile_edges.value()) {
    const Totals totals = params.pass.plan.totals[params.pass.index];
    run_count_ = totals.runs();
    const int stretch = (totals.edges() + run_cost_ * run_count_) / params.blocks + 1;
    begin_ = stretch * arch::block_index();
    end_ = begin_ + stretch;
  }

  // All threads search. At most one finds the run in which the stretch begins.
  template <int BlockThreads>
  FOVEAL_DEVICE void find_first_run(int& found) const {
#pragma unroll 4
    for (int index = arch::thread_index(); index < run_count_; index += BlockThreads) {
      const Run run = runs_[index];
      const int offset = begin_ - (run.first + run_cost_ * index);
      if (offset >= 0 && offset < run_cost_ + run.edges) found = index;
    }
  }

  // A negative index means that the stretch is past the last run.
  FOVEAL_DEVICE void start_at(int index) {
    index_ = index < 0 ? run_count_ : index;
    fetch();
  }

  [[nodiscard]] FOVEAL_DEVICE const Run& next_whole_run() const { return next_; }

  // This thread block's part of the next run. It has no edges once the stretch is over.
  FOVEAL_DEVICE Run take() {
    Run run = next_;
    const int loads = run_cost_ * ++index_;
    fetch();
    const int end = std::min(run.first + run.edges, end_ - loads);
    run.first = std::max(run.first, begin_ - loads);
    run.edges = std::max(end - run.first, 0);
    return run;
  }

 private:
  // A block has the bytes of four tiles' results, but its load overlaps their arithmetic.
  static constexpr int kRunCostInTiles = 3;

  FOVEAL_DEVICE void fetch() { next_ = index_ < run_count_ ? runs_[index_] : Run{}; }

  const Run* runs_;
  int run_cost_;
  int run_count_ = 0;
  int begin_ = 0;
  int end_ = 0;
  int index_ = 0;
  Run next_{};
};

}  // namespace foveal::gpu::paged::topk_prefill
