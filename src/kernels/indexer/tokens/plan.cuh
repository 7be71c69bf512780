// Shares out a slice's work. Neighbouring tokens of a request form a group, which reads its keys
// once. Each thread block weighs all groups, and takes an equal part of their tiles of keys.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/token_problem.h"
#include "kernels/common/token_owner.cuh"
#include "kernels/indexer/tokens/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens {

struct TokenKeys {
  int request_idx = 0;
  int row = 0;        // in its request
  int rows_left = 0;  // this one included; 0 for a padding row
  Span keys{};
};

FOVEAL_DEVICE TokenKeys keys_of(const TokenProblem& problem, int token) {
  if (problem.keys.batch.requests == 0) return {};
  const int index = find_request(problem.keys.batch, token);
  const TokenRange rows = problem.keys.query_rows(index);
  const int row = token - rows.first;
  if (row < 0 || row >= rows.count) return {};
  return {index, row, rows.count - row, problem.visible_keys(index, token, row)};
}

// The blocks bring the start of the table into L2 while they plan. One warp of each calls it.
FOVEAL_DEVICE void prefetch_table(const PagedBatch& batch) {
  constexpr int kLineEntries = 32;
  const int entry = (tile::lane_index() * arch::block_count() + arch::block_index()) * kLineEntries;
  const int request_idx = entry / batch.table_columns;
  if (batch.table.narrow == nullptr || request_idx >= batch.requests) return;
  arch::prefetch_global(batch.table.narrow + request_idx * batch.table_stride +
                        entry % batch.table_columns * batch.table.stride);
}

// Some tiles of keys, for one group.
struct Item {
  TokenRange tokens;  // in the slice
  int request_idx;
  int end_key;  // no token of the group sees a key from here on
  Span tiles;
};

// Costs gives the cost of a `tile(tokens)` for a group of that many, and of an item's `kStart`.
template <int Threads, class Costs>
class Plan {
 public:
  // The whole block calls it.
  FOVEAL_DEVICE void make(const Params& params, int group_tokens) {
    const int count = params.slice.count;
#pragma unroll 1
    for (int index = arch::thread_index(); index < count; index += Threads) {
      const TokenKeys own = keys_of(params.problem, params.slice.first + index);
      const int place = own.row % group_tokens;
      const int tokens = std::min({group_tokens - place, own.rows_left, count - index});
      entries_[index] = {own.keys.size() > params.problem.topk ? own.keys : Span{}, own.request_idx,
                         place == 0 || index == 0 ? tokens : 0};
    }
    arch::sync_block();
    const int first = arch::thread_index() * kThreadTokens;
    const int end = std::min(first + kThreadTokens, count);
    std::int64_t cost = 0;
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      const Item group = group_at(index);
      if (group.tiles.size() > 0) {
        cost += Costs::kStart + group.tiles.size() * Costs::tile(group.tokens.count);
      }
      cost_ends_[index] = cost;
    }
    const int warp = arch::thread_index() / tile::kWarpThreads;
    std::int64_t before = tile::running_sum(cost) - cost;
    if (tile::lane_index() == tile::kWarpThreads - 1) of_warps_[warp] = before + cost;
    arch::sync_block();
#pragma unroll 1
    for (int other = 0; other < warp && first < end; ++other) before += of_warps_[other];
#pragma unroll 1
    for (int index = first; index < end; ++index) cost_ends_[index] += before;
    arch::sync_block();
  }

  // Those that need scores. None do if the token's list holds them all.
  [[nodiscard]] FOVEAL_DEVICE Span keys(int index) const { return entries_[index].keys; }

  // A whole warp calls it, and gets this block's items.
  template <class Body>
  FOVEAL_DEVICE void for_each_item(const Params& params, const Body& body) const {
    const int count = params.slice.count;
    const std::int64_t total = cost_ends_[count - 1];
    const auto share = ceil_div<std::int64_t>(total, arch::block_count());
    const std::int64_t end = std::min(share * (arch::block_index() + 1), total);
#pragma unroll 1
    for (std::int64_t at = share * arch::block_index(); at < end;) {
      const int index = first_to_end_after(at, count);
      const std::int64_t start = (index > 0 ? cost_ends_[index - 1] : 0) + Costs::kStart;
      const std::int64_t next = std::min(cost_ends_[index], end);
      Item item = group_at(index);
      const auto tile_at = [&, first = item.tiles.begin](std::int64_t cost) {
        const int spent = std::max(static_cast<int>(cost - start), 0);
        return tile::uniform(first + spent / Costs::tile(item.tokens.count));
      };
      item.tiles = {tile_at(at), tile_at(next)};
      if (item.tiles.size() > 0) body(item);
      at = next;
    }
  }

 private:
  static constexpr int kThreadTokens = ceil_div(kMostSliceTokens, Threads);

  struct alignas(16) Entry {
    Span keys;
    int request_idx;
    int tokens;  // of the group that starts here, or 0
  };

  [[nodiscard]] FOVEAL_DEVICE Item group_at(int index) const {
    const Entry first = entries_[index];
    Span reach{kMaxTokens, 0};
#pragma unroll 1
    for (int member = 0; member < first.tokens; ++member) {
      const Span own = keys(index + member);
      if (own.size() > 0) reach = {std::min(reach.begin, own.begin), std::max(reach.end, own.end)};
    }
    return {{index, first.tokens},
            first.request_idx,
            reach.end,
            {reach.begin / kTileKeys, ceil_div(reach.end, int{kTileKeys})}};
  }

  // The warp searches in two steps of 32 ways.
  [[nodiscard]] FOVEAL_DEVICE int first_to_end_after(std::int64_t cost, int count) const {
    static_assert(kMostSliceTokens <= tile::kWarpThreads * tile::kWarpThreads);
    const auto first_lane = [&](int index) {
      return arch::lowest_bit(arch::ballot(cost_ends_[std::min(index, count - 1)] > cost));
    };
    const int lane = tile::lane_index();
    const int first = tile::kWarpThreads * first_lane((lane + 1) * tile::kWarpThreads - 1);
    return first + first_lane(first + lane);
  }

  Entry entries_[kMostSliceTokens];
  std::int64_t cost_ends_[kMostSliceTokens];
  std::int64_t of_warps_[Threads / tile::kWarpThreads];
};

}  // namespace foveal::gpu::indexer::tokens
