// A run's rows, and their queries. These go straight from global memory to registers, which leaves
// an A100 the shared memory for two thread blocks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/params.h"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm80 {

// With two bands of 16 rows, each fragment of K and V that a warp reads serves two products.
inline constexpr int kBands = 2;
inline constexpr int kWarpRows = kBands * tile::kWarpRows;
inline constexpr int kThreadRows = kBands * tile::kThreadRows;  // row i is fragment_row(i)
static_assert(kWarpRows == tile::kWarpThreads, "a lane finds each row");

// A product may take the channels in any order that Q and K share. A lane takes two neighbouring
// chunks of each panel, so that it loads both 16 bytes at a time, and K meets every bank once.
FOVEAL_DEVICE int own_chunk(int index) {
  return index / 2 * tile::kPanelChunks + tile::fragment_column() + index % 2;
}

struct LaneRow {
  Edge edge;
  int head;
};

// A row is an edge and a head of its pack. Rows have the numbers of their partial results.
class RunRows {
 public:
  FOVEAL_DEVICE RunRows(const Pass& pass, const Run& run)
      : pass_(pass),
        first_(run.first * pass.plan.pack_heads.value()),
        end_(first_ + run.edges * pass.plan.pack_heads.value()),
        first_head_(run.pack * pass.plan.pack_heads.value()) {}

  [[nodiscard]] FOVEAL_DEVICE int first() const { return first_; }
  [[nodiscard]] FOVEAL_DEVICE int end() const { return end_; }

  // This lane's among the warp's rows from `first_row`. Those past the end repeat the last.
  [[nodiscard]] FOVEAL_DEVICE LaneRow find(int first_row) const {
    const Plan& plan = pass_.plan;
    const int row = std::min(first_row + tile::lane_index(), end_ - 1);
    return {plan.edges[plan.edges_before(pass_.first_pack) + row / plan.pack_heads],
            first_head_ + row % plan.pack_heads};
  }

 private:
  const Pass& pass_;
  int first_;
  int end_;
  int first_head_;
};

template <int HeadDim>
struct Queries {
  static constexpr int kChunks = HeadDim / 8 / tile::kRowLanes;

  arch::Bytes16 chunks[kThreadRows][kChunks];  // in the order of `own_chunk`
  int lane_visible;

  FOVEAL_DEVICE void load(const PagedProblem& problem, const LaneRow& own) {
    lane_visible = own.edge.visible;
    const std::int64_t offset = problem.q.strides.offset(0, own.edge.token, own.head);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const auto* const source =
          reinterpret_cast<const arch::Bytes16*>(static_cast<const std::uint16_t*>(problem.q.data) +
                                                 arch::shuffle(offset, tile::fragment_row(row)));
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        chunks[row][i] = source[std::min(own_chunk(i & ~1), problem.head_dim / 8 - 2) + i % 2];
      }
    }
  }

  // The left operand of a product's step, with zeros past the head. The mask also makes ptxas
  // gather the four registers once: plain moves it would repeat for every product.
  FOVEAL_DEVICE void operand(std::uint32_t (&words)[4], int band, int step, int head_dim) const {
    const std::uint32_t mask = (8 * own_chunk(step / 4 * 2) - head_dim) >> 31;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = arch::choose_bits(
          mask, chunks[2 * band + i % 2][step / 2].words[step % 2 * 2 + i / 2], 0);
    }
  }

  // All lanes call it.
  [[nodiscard]] FOVEAL_DEVICE KeySpan visible(int row) const {
    return {arch::shuffle(lane_visible, tile::fragment_row(row))};
  }
};

}  // namespace foveal::gpu::paged::topk_prefill::sm80
