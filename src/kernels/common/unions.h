// Work that another kernel has planned: tokens with lists of blocks, which walk the union of those.
#pragma once

#include <cstdint>

namespace foveal::gpu::dense {

// One block of keys.
struct alignas(16) UnionStep {
  int first_key;
  int page;                // -1 if the table names none; it then has no choosers
  std::uint32_t choosers;  // a bit for each of the item's tokens
};

// A tile of one request's tokens, with all the query heads of a KV head.
struct alignas(16) UnionItem {
  int unit;  // request * kv_heads + kv_head
  int tile_idx;
  int first_step;
  int steps;  // 0 if the tokens are left to another kernel
};

struct UnionCounts {
  std::uint32_t items;
  std::uint32_t tickets_drawn;
};

struct Unions {
  static constexpr int kMostTokens = 32;  // of an item

  const UnionItem* items = nullptr;
  const UnionStep* steps = nullptr;
  UnionCounts* counts = nullptr;

  [[nodiscard]] constexpr bool present() const { return items != nullptr; }
};

}  // namespace foveal::gpu::dense
