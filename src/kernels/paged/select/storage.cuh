// The scoring kernel's shared memory, and the messages that its warps leave there.
#pragma once

#include <cstdint>

#include "core/paged_problem.h"
#include "kernels/paged/select/params.h"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::select {

// A tile of one request's rows, with a run of its blocks. The run may be empty.
struct Piece {
  int rows;  // 0 when there is no more work
  int first_row;
  int begin;
  int end;
  int request_idx;
  Request request;
  int first_list;
  LaterLists later;  // of the first row; `first` is -1 unless the piece begins its tile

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

// A warp's scores on their way to memory. The spare column keeps rows in different banks.
struct StagedScores {
  static constexpr int kBlocks = 16;
  float scores[tile::kWarpRows][kBlocks + 1];
};

// The running totals of the requests' costs, within each warp and over each.
template <int Threads>
struct Costs {
  std::int64_t through_thread[Threads];
  std::int64_t of_warp[Threads / tile::kWarpThreads];
};

template <class T, int HeadDim>
struct Storage {
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kWarpgroups = most_warpgroups(HeadDim);
  static constexpr int kThreads = score_threads(kWarpgroups);
  // One more would leave no room for a thread block of the ranking kernel to wait beside this one.
  static constexpr int kSlots = 6 * kNarrowHead / HeadDim;
  static constexpr int kPieceSlots = 4;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerRegisters = kWarpgroups == 3 ? 152 : 224;

  using Element = T;
  using Page = tile::SharedTile<T, kListBlockKeys, HeadDim>;

  Page pages[kSlots];
  StagedScores staged[kWarpgroups * tile::kWarpgroupWarps];
  Costs<kThreads> costs;
  Piece pieces[kPieceSlots];
  PageNote notes[kSlots];
  tile::Ring<kSlots> page_ring;
  tile::Ring<kPieceSlots> piece_ring;
};

}  // namespace foveal::gpu::paged::select
