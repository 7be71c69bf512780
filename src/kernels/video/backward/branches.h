// The pre-pass of video attention. It shares d_out out between the fine and the coarse branch.
#pragma once

#include <cstdint>

#include "core/backward_problem.h"
#include "core/views.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::video {

struct Branches {
  // The coarse branch's results, as `run_coarse` lays them out.
  const float* coarse_out = nullptr;
  const float* coarse_lse = nullptr;

  // These are written. The fine branch's tokens are the slots of padded tiles, and the coarse
  // branch's are tiles.
  Rows fine_d_out{};  // absent if it is the caller's
  Rows fine_q{};      // if wanted: q, with zeros in idle rows, where padding may hold NaN
  RowTerms fine_terms{};
  // [batch, head, query tile]: the lists' length if the tile's fine output cannot be had from out,
  // which leaves its terms wrong, and otherwise 0. Absent if the fine output was kept.
  std::int32_t* lost_counts = nullptr;
  Rows coarse_d_out{};  // for fp16 inputs it is fp32, with fp16's precision
  RowTerms coarse_terms{};
};

// It also writes d_gate. Rows are aligned, and d_out has the inputs' type.
void split_branches(const VideoBackwardProblem& problem, const Branches& branches, void* stream);

}  // namespace foveal::gpu::video
