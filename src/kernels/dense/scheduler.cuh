// Turns ticket numbers into work items.
//
// A unit is one (sequence, split, head group), and has an item for each tile of queries. Units go
// one after another, so that the blocks running at any moment share keys in L2. The last few are
// interleaved, latest queries first, so that the shortest causal items fill the end of the run.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "kernels/dense/params.h"
#include "kernels/dense/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

// A whole warp runs it. Tickets must not fall from one call to the next.
template <int TileKeys>
class Scheduler {
 public:
  FOVEAL_DEVICE explicit Scheduler(const Params& params) : params_(params) {}

  // One lane writes `work`. Returns whether the ticket names an item.
  FOVEAL_DEVICE bool describe(std::uint32_t ticket, Work& work) {
    const AttentionProblem& problem = params_.problem;
    const bool packed = problem.cu_seqlens_q.present();
    const auto sequence_units =
        static_cast<std::uint32_t>(params_.head_groups * params_.plan.splits);
    const std::uint32_t units = packed ? sequence_units : sequence_units * problem.batch;
    const std::uint32_t tiles = packed ? seek(ticket, units) : tiles_of(problem.q_tokens);
    const std::uint32_t place = ticket - tickets_before_;
    if (place >= std::uint64_t{units} * tiles) {
      if (tile::lane_index() == 0) work.tokens = -1;
      return false;
    }

    const std::uint32_t tail_units =
        params_.plan.uneven
            ? std::min(units, ceil_div<std::uint32_t>(kTailWaves * params_.plan.blocks, tiles))
            : 1;
    const std::uint32_t tail_start = (units - tail_units) * tiles;
    const bool in_tail = place >= tail_start;
    const std::uint32_t unit =
        in_tail ? units - tail_units + (place - tail_start) % tail_units : place / tiles;
    const std::uint32_t from_last = in_tail ? (place - tail_start) / tail_units : place % tiles;
    if (tile::lane_index() == 0) {
      fill(work, sequence_idx_ + static_cast<int>(unit / sequence_units), unit % sequence_units,
           static_cast<int>(tiles - 1 - from_last));
    }
    return true;
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t tiles_of(int tokens) const {
    return ceil_div<std::uint32_t>(tokens, params_.plan.block_tokens);
  }

  // Moves to the packed sequence that holds `ticket`, 32 at a time. Returns its number of query
  // tiles, or 0 past the last sequence.
  FOVEAL_DEVICE std::uint32_t seek(std::uint32_t ticket, std::uint32_t units) {
    const int sequences = params_.problem.sequence_count();
    while (sequence_idx_ < sequences) {
      const int index = sequence_idx_ + tile::lane_index();
      const std::uint32_t tiles =
          index < sequences ? tiles_of(params_.problem.rows_of(index).count) : 0;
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

  FOVEAL_DEVICE void fill(Work& work, int sequence_idx, std::uint32_t unit, int tile_idx) const {
    const AttentionProblem& problem = params_.problem;
    const Plan& plan = params_.plan;
    const int split = static_cast<int>(unit / params_.head_groups);
    work.first_head = static_cast<int>(unit % params_.head_groups) * plan.packed_heads;
    work.kv_head = static_cast<int>(static_cast<unsigned>(work.first_head) / params_.group_heads);

    const Sequence sequence = problem.sequence(sequence_idx);
    work.q_batch = sequence.q_batch;
    work.out_batch = sequence.q_batch * plan.splits + split;
    work.kv_batch = sequence.kv_batch;

    const int block_first = tile_idx * plan.block_tokens;
    work.first_token = sequence.rows.first + block_first;
    work.tokens = std::clamp(sequence.rows.count - block_first, 0, plan.block_tokens);
    work.live_tokens = std::clamp(sequence.live_queries - block_first, 0, plan.block_tokens);

    // A window's edge far outside the keys acts like one just outside, which fits an int.
    const auto near_keys = [&](std::int64_t key) {
      return static_cast<int>(
          std::clamp<std::int64_t>(key, -plan.block_tokens, sequence.keys.count));
    };
    const std::int64_t position = sequence.q_offset + block_first;
    const int window_begin = near_keys(position - problem.window_left);
    const int window_end = near_keys(position + problem.window_right + 1);
    work.window_begin = window_begin;
    work.window_end = window_end;

    const int live = std::min(sequence.live_queries - block_first, plan.block_tokens);
    int begin = std::max(window_begin, 0);
    int end = live > 0 ? std::clamp(window_end + live - 1, begin, sequence.keys.count) : begin;
    if (plan.splits > 1) {
      const int split_keys = round_up(ceil_div(end - begin, plan.splits), TileKeys);
      end = std::max(end - split * split_keys, begin);
      begin = std::max(end - split_keys, begin);
    }
    work.key_begin = begin;
    work.key_end = end;
    work.kv_origin = sequence.keys.first + begin;
  }

  const Params& params_;
  int sequence_idx_ = 0;  // these two move only in a packed batch
  std::uint32_t tickets_before_ = 0;
};

}  // namespace foveal::gpu::dense
