// The plan of a work item: a list of steps. A step is up to 64 keys, which are loaded once for all
// of the item's tiles that chose them.
#pragma once

#include <cstdint>

#include "foveal/context.h"
#include "kernels/forward/sm90/block_sparse/layout.h"

namespace foveal::gpu::block_sparse {

inline constexpr int kPieceKeys = 16;
inline constexpr int kStepPieces = 4;
inline constexpr int kStepKeys = kStepPieces * kPieceKeys;
inline constexpr int kMaxKeys = 1 << 24;
inline constexpr int kMaxBlockKeys = 1 << 16;

// Up to 16 adjacent keys.
struct Piece {
  std::uint32_t bits = 0;

  static constexpr Piece of(int first_key, int keys, int readers) {
    return {static_cast<std::uint32_t>(first_key) << 8 | keys << kItemTiles | readers};
  }

  [[nodiscard]] constexpr int first_key() const { return static_cast<int>(bits >> 8); }
  [[nodiscard]] constexpr int keys() const { return static_cast<int>(bits >> kItemTiles & 31); }
  // A bit for each tile of the item.
  [[nodiscard]] constexpr int readers() const { return static_cast<int>(bits & 7); }
};

// Its pieces ascend, and have the same readers. The last ones may be empty.
struct alignas(16) Step {
  Piece pieces[kStepPieces];
};

// For each piece of a step, a bit for each of the item's warps whose part chose it. Only items with
// tiles of several parts have them.
struct alignas(8) Choices {
  std::uint16_t warps[kStepPieces];
};

struct alignas(16) StepList {
  std::int64_t first = 0;
  int count = 0;
};

// Batch entries and KV heads with the same pattern share their lists.
struct StepPlan {
  StepList* lists = nullptr;
  Step* steps = nullptr;
  Choices* choices = nullptr;  // beside the first steps
  int batch_stride = 0;
  int head_stride = 0;
  std::uint32_t* tickets_drawn = nullptr;  // zeroed for the attention kernel

  [[nodiscard]] constexpr const StepList& list(int batch, int kv_head, int item) const {
    return lists[batch * batch_stride + kv_head * head_stride + item];
  }
};

// Queues the kernel that makes the plan, in scratch memory.
StepPlan plan_steps(const Layout& layout, const Context& context);

}  // namespace foveal::gpu::block_sparse
