// A launch in which each warp takes one (batch, token, head) row.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "arch/runtime.h"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/error.h"
#include "tile/warp.cuh"

namespace foveal::gpu {

inline constexpr int kRowsPerBlock = 4;
inline constexpr int kRowGridThreads = kRowsPerBlock * tile::kWarpThreads;

inline arch::LaunchShape row_grid(const RowsShape& shape) {
  if (shape.rows() > std::numeric_limits<int>::max()) {
    throw Error(ErrorKind::not_implemented, "batch * tokens * heads is " +
                                                std::to_string(shape.rows()) +
                                                "; the GPU takes fewer than 2^31 rows in one call");
  }
  return {.blocks = static_cast<int>(ceil_div<std::int64_t>(shape.rows(), kRowsPerBlock)),
          .threads = kRowGridThreads};
}

struct GridRow {
  int batch;  // past the end for the last block's spare warps
  int token;
  int head;

  FOVEAL_DEVICE explicit GridRow(const RowsShape& shape) {
    const unsigned row =
        static_cast<unsigned>(arch::block_index()) * kRowsPerBlock + tile::warp_index();
    head = static_cast<int>(row % shape.heads);
    token = static_cast<int>(row / shape.heads % shape.tokens);
    batch = static_cast<int>(row / shape.heads / shape.tokens);
  }

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Strides& strides) const {
    return strides.offset(batch, token, head);
  }
};

}  // namespace foveal::gpu
