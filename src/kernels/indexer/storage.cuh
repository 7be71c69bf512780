// The messages that a scoring kernel's warps leave in shared memory.
#pragma once

#include <cstdint>

#include "core/paged_problem.h"
#include "kernels/indexer/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {

// A tile of one request's rows, with a run of its blocks. The run may be empty.
struct Portion {
  int rows;  // 0 when there is no more work
  int first_row;
  int begin;
  int end;
  int request_idx;
  Request request;
  int first_list;
  LaterLists later;  // of the first row; `first` is -1 unless the portion begins its tile

  [[nodiscard]] constexpr int key_end(int token) const {
    const Request copy = request;  // or the clamp's references would go through local memory
    return copy.key_end(token - copy.rows.first);
  }
};

enum class PageNote : std::uint8_t {
  plain,   // every row sees all of it, and none is forced to take it
  edge,    // that may not be so
  absent,  // the table names no page, and the slot holds anything
};

// The running totals of the requests' costs, within each warp and over each.
template <int Threads>
struct Costs {
  std::int64_t through_thread[Threads];
  std::int64_t of_warp[Threads / tile::kWarpThreads];
};

}  // namespace foveal::gpu::indexer
