// What Video Sparse Attention leaves for a block-sparse kernel to do.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/tiling.h"
#include "core/views.h"

namespace foveal {

// The fine stage adds gate * output to its result.
struct CoarseTerm {
  const float* output = nullptr;  // [batch, head, row of blocks, channel]
  Rows gate{};                    // 1 if absent
  Rows fine{};                    // if wanted: the result before that, in aligned rows

  [[nodiscard]] constexpr const float* row(const AttentionProblem& problem, int batch, int head,
                                           int block_row) const {
    const std::int64_t unit = std::int64_t{batch} * problem.heads + head;
    return output + (unit * problem.blocks.rows + block_row) * problem.value_dim;
  }
};

struct FineStage {
  AttentionProblem problem;  // with aligned inputs and the chosen lists
  Tiling raster{};  // its volume is 0 for padded tiles; otherwise K and V are in tile order
  CoarseTerm coarse{};
};

}  // namespace foveal
