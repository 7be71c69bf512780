// Turns a block's number into its work item.
//
// Units go one after another, so that the blocks running at any moment share keys in L2. The last
// few are interleaved, latest queries first, so that the shortest causal items fill the end.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "core/tile_slots.h"
#include "core/tiling.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/masks/piece_lists.h"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

struct Work {
  int sequence_idx;
  int q_batch;
  int out_batch;
  int kv_batch;
  int first_head;
  int kv_head;

  int item_idx;  // within its sequence
  int block_row;
  TileBox box;     // of its row of blocks, or else of its sequence
  int first_slot;  // within `box`
  int tokens;
  int live_tokens;  // the others see no key

  // Token t sees the keys from window.begin + t up to window.end + t. Keys count from the
  // sequence's first, which is token `kv_origin`.
  Span window;
  int key_begin;  // of what any token sees
  int key_end;
  int kv_origin;

  // Tiles count from the sequence's first key, or from the start of the list.
  std::int64_t list_start;
  int next_tile;  // the first that has not been looked at
  int end_tile;

  int position;  // of its first token; only for ALiBi
};

// `find_packed_tile` by a whole warp, which waits for a fifth as many loads. The rows before the
// first offset take the first slots, and the rows after the last one come last.
FOVEAL_DEVICE TilePlace find_packed(const Params& params, int number) {
  const AttentionProblem& problem = params.problem;
  const auto start_of = [&](int n) {
    if (n == 0) return 0;
    return first_packed_slot(n, problem.cu_seqlens_q.clamped(n - 1, 0, problem.q_tokens),
                             params.plan.item_tokens);
  };
  int low = 0;
  for (int count = problem.sequence_count(); count > 1;) {
    const int stride = ceil_div(count, int{tile::kWarpThreads});
    const int own = tile::lane_index() * stride;
    const std::uint32_t before = arch::ballot(own < count && start_of(low + own) <= number);
    const int skipped = arch::count_bits(before >> 1) * stride;
    low += skipped;
    count = std::min(stride, count - skipped);
  }
  const int margin = problem.batch + (low == 0 ? 0 : 1);
  return {low == 0 || low > problem.batch ? margin : low - 1, number - start_of(low)};
}

FOVEAL_DEVICE Sequence sequence_of(const Params& params, int index) {
  if (params.walk != Walk::kPages) return params.problem.sequence(index);
  if (index >= params.problem.batch) return {};
  const Sequence sequence = params.pages.batch.sequence(index);
  const bool packed = params.pages.batch.cu_seqlens_q.present();
  return packed && sequence.rows.count <= params.pages.short_rows ? Sequence{} : sequence;
}

// Returns the place of the item's first token in its sequence, which means nothing in a raster.
FOVEAL_DEVICE int find_tokens(Work& work, const Params& params, const Sequence& sequence) {
  const Plan& plan = params.plan;
  int before_box = 0;
  int part = work.item_idx;
  work.box = {.first_token = sequence.rows.first, .size = sequence.rows.count};
  if (params.walk == Walk::kLists) {
    work.block_row = work.item_idx / plan.row_items;
    part = work.item_idx % plan.row_items;
    if (params.raster.volume > 0) {
      work.box = params.raster.box(work.block_row);
    } else {
      const int block_rows = params.problem.blocks.block_rows;
      before_box = work.block_row * block_rows;
      work.box = {.first_token = before_box,
                  .size = std::min(block_rows, sequence.rows.count - before_box)};
    }
  }
  work.first_slot = part * plan.item_tokens.value();
  work.tokens = std::clamp(work.box.size - work.first_slot, 0, plan.item_tokens.value());
  const int first = before_box + work.first_slot;
  work.live_tokens = std::clamp(sequence.live_queries - first, 0, work.tokens);
  return first;
}

FOVEAL_DEVICE void find_keys(Work& work, const Params& params, const Sequence& sequence,
                             std::int64_t position, int split) {
  const Plan& plan = params.plan;
  const int keys = sequence.keys.count;
  work.window = window_at(params.problem.options, position).clamped(-work.tokens, keys);
  work.position = static_cast<int>(position);
  work.key_begin = std::max(work.window.begin, 0);
  work.key_end = std::min(work.window.end + work.live_tokens - 1, keys);
  work.kv_origin = sequence.keys.first;
  if (work.live_tokens == 0 || work.key_end <= work.key_begin) return;

  int begin = work.key_begin / kTileKeys;
  int end = ceil_div(work.key_end, int{kTileKeys});
  if (params.walk == Walk::kLists) {
    const piece_lists::PieceLists& lists = params.lists;
    const piece_lists::PieceList list =
        lists.lists[lists.strides.offset(work.q_batch, work.block_row, work.first_head)];
    work.list_start = list.first_tile;
    begin = 0;
    end = list.tiles;
  }
  const int share = (end - begin + plan.splits.value() - 1) / plan.splits;
  work.next_tile = begin + split * share;
  work.end_tile = std::min(work.next_tile + share, end);
}

// A whole warp calls it. The item may have no tokens.
FOVEAL_DEVICE Work find_work(const Params& params) {
  const AttentionProblem& problem = params.problem;
  const Plan& plan = params.plan;
  const int number = arch::block_index();
  const int early_units = plan.units - plan.tail_units.value();
  const int in_tail = number - early_units * plan.unit_items.value();
  const int unit = in_tail < 0 ? number / plan.unit_items : early_units + in_tail % plan.tail_units;
  const int rank = in_tail < 0 ? number % plan.unit_items : in_tail / plan.tail_units;
  const int split = unit / plan.head_groups % plan.splits;

  Work work{};
  work.sequence_idx = unit / plan.head_groups / plan.splits;
  work.item_idx = plan.first_item + plan.unit_items.value() - 1 - rank;
  const bool packed = problem.cu_seqlens_q.present();
  if (packed) {
    const TilePlace place = find_packed(params, work.item_idx);
    if (place.tile_idx < 0) return work;  // only under offsets that fall
    work.sequence_idx = place.sequence;
    work.item_idx = std::min(place.tile_idx, problem.q_tokens / plan.item_tokens + 1);
  }
  const Sequence sequence = sequence_of(params, work.sequence_idx);
  work.q_batch = sequence.q_batch;
  work.out_batch = split * (packed ? 1 : problem.batch) + sequence.q_batch;
  work.kv_batch = sequence.kv_batch;
  work.first_head = unit % plan.head_groups * plan.packed_heads.value();
  work.kv_head = work.first_head / params.group_heads;
  find_keys(work, params, sequence, sequence.q_offset + find_tokens(work, params, sequence), split);
  return work;
}

}  // namespace foveal::gpu::forward::sm80
