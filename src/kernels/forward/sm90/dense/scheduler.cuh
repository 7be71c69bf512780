// Turns ticket numbers into work items.
//
// A unit is one (sequence, split, head group), and has an item for each tile of queries. Units go
// one after another, so that the blocks running at any moment share keys in L2. The last few are
// interleaved, latest queries first, so that the shortest causal items fill the end of the run.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/common/unions.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

FOVEAL_DEVICE std::uint32_t draw_ticket(const Params& params, std::uint32_t previous) {
  if (params.tickets_drawn == nullptr) {
    // Dealt back and forth, so that a block with a long item gets a short one next.
    const int rest_of_round =
        params.plan.blocks - 1 - static_cast<int>(previous % params.plan.blocks);
    return previous + 2 * rest_of_round + 1;
  }
  arch::wait_for_previous_kernel();  // which zeroes the counter
  const std::uint32_t drawn =
      tile::lane_index() == 0 ? arch::atomic_add(params.tickets_drawn, 1) : 0;
  return arch::shuffle(drawn, 0) + params.plan.blocks;
}

// A whole warp runs it. Tickets must not fall from one call to the next.
template <int TileKeys, bool Fp8>
class Scheduler {
 public:
  FOVEAL_DEVICE explicit Scheduler(const Params& params) : params_(params) {}

  // One lane writes `work`. Returns whether the ticket names an item.
  FOVEAL_DEVICE bool describe(std::uint32_t ticket, Work& work) {
    if (ticket >= static_cast<std::uint32_t>(params_.plan.most_items)) return no_more(work);
    const int sequence_units = params_.head_groups.value() * params_.plan.splits;
    Place place{};
    if (params_.problem.cu_seqlens_q.present()) [[unlikely]] {
      const int tiles = static_cast<int>(seek(ticket, sequence_units));
      if (tiles == 0) return no_more(work);
      const int tail_units = count_tail_units(params_.plan, sequence_units, tiles);
      place = locate(static_cast<int>(ticket - tickets_before_), sequence_units, tiles, tiles,
                     tail_units, tail_units);
    } else {
      const int units = sequence_units * params_.problem.batch;
      const int tiles = params_.query_tiles.value();
      place = locate(static_cast<int>(ticket), units, tiles, params_.query_tiles,
                     params_.tail_units.value(), params_.tail_units);
    }
    if (tile::lane_index() == 0) fill(work, place);
    return true;
  }

  // The same for the items of unions.h.
  FOVEAL_DEVICE bool describe_union(std::uint32_t ticket, Work& work) const {
    const Unions& unions = params_.pages.unions;
    arch::wait_for_previous_kernel();  // which queues them
    if (ticket >= unions.counts->items) return no_more(work);
    if (tile::lane_index() == 0) {
      const UnionItem item = unions.items[ticket];
      fill(work, {item.unit, item.tile_idx});
      work.first_step = item.first_step;
      work.steps = item.steps;
    }
    return true;
  }

 private:
  struct Place {
    int unit;
    int tile_idx;
  };

  FOVEAL_DEVICE static bool no_more(Work& work) {
    if (tile::lane_index() == 0) work.tokens = -1;
    return false;
  }

  // Each count comes with a way to divide by it.
  template <class Divide>
  FOVEAL_DEVICE static Place locate(int item, int units, int tiles, const Divide& by_tiles,
                                    int tail_units, const Divide& by_tail_units) {
    const int in_tail = item - (units - tail_units) * tiles;
    if (in_tail < 0) return {item / by_tiles, tiles - 1 - item % by_tiles};
    return {units - tail_units + in_tail % by_tail_units, tiles - 1 - in_tail / by_tail_units};
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t tiles_of(int tokens) const {
    return ceil_div<std::uint32_t>(tokens, params_.plan.block_tokens);
  }

  // Moves to the packed sequence that holds `ticket`, 32 at a time. Returns its number of query
  // tiles, or 0 past the last sequence.
  FOVEAL_DEVICE std::uint32_t seek(std::uint32_t ticket, std::uint32_t units) {
    const int sequences = params_.packed_sequences;
    while (sequence_idx_ < sequences) {
      const int index = sequence_idx_ + tile::lane_index();
      const int rows = index < sequences ? params_.problem.rows_of(index).count : 0;
      const std::uint32_t tiles = rows > params_.pages.short_rows ? tiles_of(rows) : 0;
      // Up to the first lane that passes the ticket, no sum can wrap.
      const std::uint32_t end = tickets_before_ + tile::running_sum(tiles * units);
      const std::uint32_t holders = arch::ballot(end > ticket);
      if (holders != 0) {
        const int lane = arch::lowest_bit(holders);
        sequence_idx_ += lane;
        tickets_before_ = arch::shuffle(end - tiles * units, lane);
        return arch::shuffle(tiles, lane);
      }
      sequence_idx_ += tile::kWarpThreads;
      tickets_before_ = arch::shuffle(end, tile::kWarpThreads - 1);
    }
    return 0;
  }

  [[nodiscard]] FOVEAL_DEVICE Sequence ragged_sequence(int index) const {
    if (Fp8 || !params_.pages.present()) return params_.problem.sequence(index);
    return params_.pages.batch.sequence(index);
  }

  FOVEAL_DEVICE void fill(Work& work, Place place) const {
    const AttentionProblem& problem = params_.problem;
    const Plan& plan = params_.plan;
    const int sequence_split = place.unit / params_.head_groups;
    const int split = sequence_split % params_.splits;
    const int first_head = place.unit % params_.head_groups * plan.packed_heads;
    work.first_head = first_head;
    work.kv_head = first_head / params_.group_heads;

    const int sequence_idx = sequence_idx_ + sequence_split / params_.splits;
    const Sequence sequence =
        params_.ragged_batch ? ragged_sequence(sequence_idx) : problem.whole_sequence(sequence_idx);
    work.q_batch = sequence.q_batch;
    work.out_batch = sequence.q_batch * plan.splits + split;
    work.kv_batch = sequence.kv_batch;

    const int block_first = (params_.first_query_tile + place.tile_idx) * plan.block_tokens;
    work.first_token = sequence.rows.first + block_first;
    work.tokens = std::clamp(sequence.rows.count - block_first, 0, plan.block_tokens);
    work.live_tokens = std::clamp(sequence.live_queries - block_first, 0, plan.block_tokens);

    const Span window = window_at(problem.options, sequence.q_offset + block_first)
                            .clamped(-plan.block_tokens, sequence.keys.count);
    work.window_begin = window.begin;
    work.window_end = window.end;

    const int live = std::min(sequence.live_queries - block_first, plan.block_tokens);
    int begin = std::max(window.begin, 0);
    int end = live > 0 ? std::clamp(window.end + live - 1, begin, sequence.keys.count) : begin;
    if (problem.blocks.present() && end > begin) [[unlikely]] {
      // Tiles then coincide with blocks. The summary hides the keys past the sequence's end.
      begin -= begin % TileKeys;
      end = round_up(end, TileKeys);
    }
    if (plan.splits > 1) {
      const int split_keys = round_up((end - begin + plan.splits - 1) / params_.splits, TileKeys);
      end = std::max(end - split * split_keys, begin);
      begin = std::max(end - split_keys, begin);
    }
    work.key_begin = begin;
    work.key_end = end;
    work.kv_origin = sequence.keys.first + begin;
    // Packed rows outside every sequence see no key, and have no scales or slopes.
    const int own_sequence = sequence_idx < problem.batch ? sequence_idx : 0;
    work.sequence_idx = own_sequence;
    work.first_query = block_first;
    work.position = static_cast<int>(
        std::clamp<std::int64_t>(sequence.q_offset + block_first, -kMaxTokens, kMaxTokens));
    if constexpr (Fp8) {
      work.real_key_end = end > begin ? std::min(end, sequence.keys.count) : 0;
      work.first_value_group =
          params_.values.first_group(problem, sequence_idx, sequence, work.kv_head);
      work.key_scale = problem.k_scale.at(own_sequence, 0, work.kv_head);
      work.value_scale = problem.v_scale.at(own_sequence, 0, work.kv_head);
    } else {
      work.real_key_end = sequence.keys.count;
    }
  }

  const Params& params_;
  int sequence_idx_ = 0;  // these two move only in a packed batch
  std::uint32_t tickets_before_ = 0;
};

}  // namespace foveal::gpu::dense
