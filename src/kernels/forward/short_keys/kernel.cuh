// Attention for many short sequences, on every GPU. These are bound by memory, and by the fixed
// cost of an item, so blocks are small and several share an SM. A block loads the keys and values
// of as many heads as it has room for, and its warps then take turns at their tasks with no
// barrier. Longer keys go a segment at a time, which is slower.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/forward/short_keys/item.cuh"
#include "kernels/forward/short_keys/padded_rows.cuh"
#include "kernels/forward/short_keys/params.h"
#include "kernels/forward/short_keys/task.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::short_keys {

template <class T, int Width, bool Biased>
class Block {
 public:
  FOVEAL_DEVICE Block(const Params& params, const Item& item)
      : params_(params), problem_(params.problem), plan_(params.plan), item_(item) {}

  FOVEAL_DEVICE void run() {
    const int first_key = tile::uniform(item_.keys.begin & -kPieceKeys);
    const int padded = std::max(
        round_up(tile::uniform(item_.keys.end) - first_key, int{kPieceKeys}), int{kPieceKeys});
    const int segment = std::min(padded, plan_.capacity);
    const int heads_at_once = quotient(plan_.capacity, segment);
#pragma unroll 1
    for (int done = 0; done < tile::uniform(item_.kv_heads); done += heads_at_once) {
      const Heads heads{item_.first_kv_head + done,
                        tile::uniform(std::min(heads_at_once, item_.kv_heads - done)), segment};
      take_heads(heads, {first_key, first_key + padded}, done > 0);
    }
  }

 private:
  using Rows16 = PaddedRows<Width>;

  // KV heads that are in shared memory together.
  struct Heads {
    int first;
    int count;
    int segment;  // keys of each
  };

  // Exact for numbers below 2^20, and far shorter than a division.
  FOVEAL_DEVICE static int quotient(int number, int divisor) {
    return static_cast<int>((static_cast<float>(number) + 0.5F) *
                            arch::reciprocal(static_cast<float>(divisor)));
  }

  [[nodiscard]] FOVEAL_DEVICE Rows16 keys() const {
    return {&arch::shared_storage<char>() + kItemBytes};
  }
  [[nodiscard]] FOVEAL_DEVICE Rows16 values() const { return keys().from(plan_.capacity); }

  [[nodiscard]] FOVEAL_DEVICE Rows16 queries() const {
    return keys().from(2 * plan_.capacity + kTaskRows * warp_);
  }

  // The latest rows come first: under a causal mask they take longest.
  [[nodiscard]] FOVEAL_DEVICE TaskPlace place_of(const Heads& heads, int task) const {
    const int query_heads = heads.count * params_.group;
    const int from_end = quotient(task, query_heads);
    return {heads.first * params_.group + task - from_end * query_heads,
            (row_tasks() - 1 - from_end) * kTaskRows};
  }

  [[nodiscard]] FOVEAL_DEVICE int row_tasks() const { return ceil_div(item_.rows, int{kTaskRows}); }

  FOVEAL_DEVICE void take_heads(const Heads& heads, Span all, bool is_in_use) {
    const int tasks = tile::uniform(heads.count * params_.group * row_tasks());
    const bool stays = all.size() == heads.segment;
    TaskPlace next = place_of(heads, warp_);
    if (warp_ < tasks) request_queries(next);
#pragma unroll 1
    for (int first = 0; first < tasks; first += plan_.warps) {
      const bool has_task = first + warp_ < tasks;
      const int first_row =
          quotient(next.head - heads.first * params_.group, params_.group) * heads.segment;
      Task<T, Width, Biased> task(params_, item_);
      const auto hold = [&](int key) {
        if (stays && first > 0) return arch::wait_for_copies<0>();
        if (is_in_use) arch::sync_block();
        request_keys(heads, key);
        arch::wait_for_copies<0>();
        arch::sync_block();
        is_in_use = true;
      };
      // Each segment's turn has one place that holds it, since that takes much code.
#pragma unroll 1
      for (int key = all.begin; key < all.end; key += heads.segment) {
        hold(key);
        if (!has_task) continue;
        if (key == all.begin) {
          arch::sync_warp();
          task.begin(next, queries());
          arch::sync_warp();
          next = place_of(heads, first + plan_.warps + warp_);
          if (first + plan_.warps + warp_ < tasks) request_queries(next);
        }
        task.attend(keys().from(first_row), values().from(first_row), {key, key + heads.segment});
      }
      if (has_task) task.finish();
    }
  }

  FOVEAL_DEVICE static const std::uint16_t* row_of(const Rows& rows, int batch, int token,
                                                   int head) {
    return static_cast<const std::uint16_t*>(rows.data) + rows.strides.offset(batch, token, head);
  }

  FOVEAL_DEVICE void request_queries(TaskPlace place) const {
    const int own = Rows16::copied_row();
    const std::uint16_t* source =
        row_of(problem_.q, item_.q_batch, item_.first_token + place.first_row + own, place.head);
#pragma unroll
    for (int row = own; row < own + kTaskRows; row += Rows16::kCopyRows) {
      queries().copy(row, source, place.first_row + row < item_.live_rows ? problem_.head_dim : 0);
      source += Rows16::kCopyRows * problem_.q.strides.token;
    }
    arch::commit_copies();
  }

  // Keys that no row sees become zeros. Each warp takes some rows of every head.
  FOVEAL_DEVICE void request_keys(const Heads& heads, int first_key) const {
    const int step = plan_.warps * Rows16::kCopyRows;
    const int own = warp_ * Rows16::kCopyRows + Rows16::copied_row();
    const int token = item_.kv_origin + first_key + own;
    const std::uint16_t* k = row_of(problem_.k, item_.kv_batch, token, heads.first);
    const std::uint16_t* v = row_of(problem_.v, item_.kv_batch, token, heads.first);
#pragma unroll 1
    for (int key = own; key < heads.segment; key += step) {
      const bool seen = first_key + key >= item_.keys.begin && first_key + key < item_.keys.end;
#pragma unroll 1
      for (int head = 0; head < heads.count; ++head) {
        const int row = head * heads.segment + row_of_key(key);
        keys().copy(row, k + head * problem_.k.strides.head, seen ? problem_.head_dim : 0);
        values().copy(row, v + head * problem_.v.strides.head, seen ? problem_.value_dim : 0);
      }
      k += step * problem_.k.strides.token;
      v += step * problem_.v.strides.token;
    }
    arch::commit_copies();
  }

  const Params& params_;
  const AttentionProblem& problem_;
  const Plan& plan_;
  const Item& item_;
  int warp_ = tile::warp_index();
};

template <class T, int Width, bool Biased>
FOVEAL_KERNEL(most_warps(Width) * tile::kWarpThreads, least_blocks(Width))
void short_keys_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  // In registers it would be spilled.
  static_assert(sizeof(Item) <= kItemBytes);
  auto& item = arch::shared_storage<Item>();
  if (arch::thread_index() == 0) item = find_item(params);
  arch::sync_block();
  if (tile::uniform(item.rows) > 0) Block<T, Width, Biased>(params, item).run();
  if (tile::warp_index() == 0) audit::check(params.audited, audit::Team::across_blocks());
}

template <int Width>
void launch_width(const Params& params, int blocks, void* stream) {
  const arch::LaunchShape shape{.blocks = blocks,
                                .threads = params.plan.warps * tile::kWarpThreads,
                                .shared_bytes = params.plan.shared_bytes()};
  const auto launch_as = [&]<class T>(T) {
    if constexpr (Width <= kWidestBiased) {
      if (params.problem.mask.data != nullptr)
        return arch::launch<short_keys_kernel<T, Width, true>>(shape, stream, params);
    }
    arch::launch<short_keys_kernel<T, Width, false>>(shape, stream, params);
  };
  params.problem.q.dtype == DType::float16 ? launch_as(Half{}) : launch_as(BFloat16{});
}

}  // namespace foveal::gpu::forward::short_keys
