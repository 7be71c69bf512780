// Turns a block's number into its rows, heads and keys.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/tile_slots.h"
#include "core/views.h"
#include "kernels/forward/short_keys/params.h"

namespace foveal::gpu::forward::short_keys {

// Rows and keys count from the item's first, and from the sequence's first.
struct Item {
  int q_batch = 0;
  int kv_batch = 0;
  int first_kv_head = 0;
  int kv_heads = 0;

  int first_token = 0;  // in q and the outputs
  int rows = 0;
  int live_rows = 0;  // the others see no key

  int kv_origin = 0;  // the token of key 0
  Span keys{};        // that any row sees
  Span window{};      // row r sees those from window.begin + r up to window.end + r
};

struct ItemPlace {
  int sequence;
  int first_row;
};

// The later item that starts among the `item_tokens` from `token`. Only the sequence that has that
// token can have one there. If it has none, the row lies past its end.
FOVEAL_DEVICE ItemPlace later_item(const AttentionProblem& problem, int token, int item_tokens) {
  const auto start_of = [&](int n) {
    return n == 0 ? 0 : problem.cu_seqlens_q.clamped(n - 1, 0, problem.q_tokens);
  };
  const int n = last_start_by(token, problem.sequence_count(), start_of);
  const int sequence = n == 0 ? problem.batch : (n > problem.batch ? n : n - 1);
  const int before = token - start_of(n);
  return {sequence, before > 0 ? round_up(before, item_tokens) : problem.q_tokens};
}

FOVEAL_DEVICE Item find_item(const Params& params) {
  const AttentionProblem& problem = params.problem;
  const Plan& plan = params.plan;
  // Heads go fastest: they read neighbouring memory.
  const int index = arch::block_index() / plan.head_blocks - plan.later_items;
  const int first_kv_head = arch::block_index() % plan.head_blocks * plan.block_heads;
  const auto [sequence_idx, first_row] =
      index < 0
          ? later_item(problem, (index + plan.later_items) * plan.item_tokens, plan.item_tokens)
          : ItemPlace{index / plan.sequence_items, index % plan.sequence_items * plan.item_tokens};
  const Sequence sequence =
      problem.is_ragged() ? problem.sequence(sequence_idx) : problem.whole_sequence(sequence_idx);
  if (plan.leaves_long && sequence.rows.count > plan.item_tokens) return {};

  const int rows = std::clamp(sequence.rows.count - first_row, 0, plan.item_tokens);
  const int live_rows = std::clamp(sequence.live_queries - first_row, 0, rows);
  const Span window =
      window_at(problem.options, sequence.q_offset + first_row).clamped(-rows, sequence.keys.count);
  const Span reach{window.begin, window.end + live_rows - 1};
  return {.q_batch = sequence.q_batch,
          .kv_batch = sequence.kv_batch,
          .first_kv_head = first_kv_head,
          .kv_heads = std::min(plan.block_heads, problem.kv_heads - first_kv_head),
          .first_token = sequence.rows.first + first_row,
          .rows = rows,
          .live_rows = live_rows,
          .kv_origin = sequence.keys.first,
          .keys = live_rows > 0 ? reach.within({0, sequence.keys.count}) : Span{},
          .window = window};
}

}  // namespace foveal::gpu::forward::short_keys
