// Turns jobs into tickets, each of which a block takes. One warp of every block works it out.
//
// Narrow jobs read each key once, so their units lie end to end on a line, and the first tickets
// are equal stretches of it. They get a share of the blocks by their cost, and so run beside the
// wide jobs. The end of a long line goes last, in ever shorter stretches, to whichever blocks are
// early. Blocks that read the same keys must do so together, so a wide job's tickets are single
// items, longest first. Its units are cut into pieces if they are too long for one block, or would
// leave the last wave thin.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "kernels/paged/batch/sm90/jobs.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

// Of numbers that are not negative, which takes fewer instructions.
constexpr int quotient(int number, int divisor) {
  return static_cast<int>(static_cast<unsigned>(number) / static_cast<unsigned>(divisor));
}

inline constexpr int kLeastShortStretch = 12;

struct Schedule {
  // A narrow job's place on the line, in grains. A wide job's items lie beyond its end.
  Span places[kMostJobs];
  int line;
  int long_stretches;
  int long_stretch;  // its length
  int stretches;
  float taper;  // by how much each short stretch is longer than the next
  int wide_items;
  Span tail;  // these are cut further
  int tail_pieces;

  [[nodiscard]] constexpr int wide_tickets() const {
    return wide_items + tail.size() * (tail_pieces - 1);
  }

  [[nodiscard]] constexpr int first_wide_slot() const { return 2 * stretches; }

  [[nodiscard]] constexpr int start_of(int stretch) const {
    const int long_ones = std::min(stretch, int{long_stretches});
    const int short_ones = stretch - long_ones;
    const int steps = short_ones * (2 * (stretches - long_stretches) - 1 - short_ones) / 2;
    const int start = long_ones * long_stretch + short_ones * kLeastShortStretch +
                      static_cast<int>(taper * static_cast<float>(steps));
    return stretch == stretches ? line : std::min(start, int{line});
  }

  [[nodiscard]] constexpr int stretch_at(int place) const {
    int stretch = quotient(place, long_stretch);
    if (stretch < long_stretches) return stretch;
    stretch = long_stretches;
    for (int end = stretches; end - stretch > 1;) {
      const int middle = (stretch + end) / 2;
      (start_of(middle) <= place ? stretch : end) = middle;
    }
    return stretch;
  }
};

// From the one that holds the first key. Even a unit without keys has one.
FOVEAL_DEVICE int grains_of(Span keys) {
  const auto end = ceil_div<unsigned>(keys.end, kGrain);
  return std::max(static_cast<int>(end - static_cast<unsigned>(keys.begin) / kGrain), 1);
}

struct Scheduler {
  struct WideJob {
    int job;
    int units;
    int longest;  // in grains
    int shortest;
  };

  WideJob wide[kMostJobs];

  // Any thread may call it, before `plan`. A wide job's size is -1.
  FOVEAL_DEVICE static void measure(const Params& params, const Job& job, Span& place) {
    const int rows = rows_of(params, job);
    const int grains = grains_of(keys_of(params, job, 0, job.request.rows.count));
    place.end = rows > kTileRows ? -1
                : rows > 0       ? params.kv_heads.value() * (params.unit_grains + grains)
                                 : 0;
  }

  // A lane takes a run of jobs, whose odd length keeps it from the others' banks.
  FOVEAL_DEVICE void plan(const Params& params, Jobs& jobs, Schedule& schedule) {
    const int run = static_cast<int>(ceil_div<unsigned>(jobs.count, tile::kWarpThreads)) | 1;
    const int first = tile::lane_index() * run;
    const int end = std::min(first + run, jobs.count);
    int own_size = 0;
    int own_wide = 0;
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      own_size += std::max(schedule.places[index].end, 0);
      own_wide += schedule.places[index].end < 0 ? 1 : 0;
    }
    int place = tile::running_sum(own_size) - own_size;
    int rank = tile::running_sum(own_wide) - own_wide;
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      const int size = schedule.places[index].end;
      if (size < 0) wide[rank++].job = index;
      schedule.places[index].begin = place;
      schedule.places[index].end = place += std::max(size, 0);
    }
    const int line = arch::shuffle(place, tile::kWarpThreads - 1);
    const int wide_jobs = arch::shuffle(rank, tile::kWarpThreads - 1);
    arch::sync_warp();
    if (wide_jobs > 0) [[unlikely]] {
      plan_wide(params, jobs, schedule, line, wide_jobs);
    } else if (tile::lane_index() == 0) {
      // On a spare SM, the merge can start early and fetch its code.
      const int blocks = std::max(arch::block_count() - 1, 1);
      // With few units, equal stretches end together, and more would only add partial results.
      const bool is_uneven = jobs.count * params.kv_heads.value() >= 3 * blocks;
      cut_line(params, schedule, line, blocks, is_uneven ? kPartsAlone : kMaxTokens);
    }
  }

 private:
  static constexpr float kItemGrains = 6;
  static constexpr float kPartialGrains = 6;  // to write one and merge it
  // Blocks that finish their stretch early go on to the wide jobs, but nobody helps a late one.
  static constexpr float kNarrowBias = 1.25F;
  static constexpr float kBiasWithManyWaves = 1.55F;

  static constexpr int kPartsAlone = 8;   // see `cut_line`
  static constexpr int kPartsBeside = 6;  // wide jobs

  // One part in `parts` goes to short stretches, if there is a counter to draw them from.
  FOVEAL_DEVICE static void cut_line(const Params& params, Schedule& schedule, int line, int blocks,
                                     int parts) {
    const int all_blocks = arch::block_count();
    const bool has_end =
        params.tickets_drawn != nullptr && line / parts >= all_blocks * kLeastShortStretch / 2;
    const int start = has_end ? line - line / parts : line;
    const int stretch = std::max(quotient(start + blocks - 1, blocks), params.unit_grains + 2);
    schedule.line = line;
    schedule.long_stretch = stretch;
    schedule.taper = 0;
    schedule.stretches = schedule.long_stretches = quotient(start + stretch - 1, stretch);
    if (has_end) [[unlikely]] {
      const int rest = std::max(line - schedule.stretches * stretch, 0);
      const int count = std::min(ceil_div(rest, 2 * kLeastShortStretch), all_blocks);
      schedule.stretches += count;
      schedule.taper = static_cast<float>(std::max(rest - count * kLeastShortStretch, 0)) *
                       arch::reciprocal(static_cast<float>(std::max(count * (count - 1) / 2, 1)));
    }
    schedule.wide_items = 0;
    schedule.tail = {};
    schedule.tail_pieces = 1;
  }

  // The first lane with the least time.
  FOVEAL_DEVICE static int fastest_lane(float time) {
    const float least = -tile::max_over_lanes<tile::kWarpThreads>(-time);
    return arch::lowest_bit(arch::ballot(time == least));
  }

  FOVEAL_DEVICE void plan_wide(const Params& params, Jobs& jobs, Schedule& schedule, int line,
                               int count) {
    const int lane = tile::lane_index();
    float cost = 0;
    float longest = 0;
#pragma unroll 1
    for (int index = lane; index < count; index += tile::kWarpThreads) {
      WideJob& own = wide[index];
      const Job job = jobs.all[own.job];
      const int tokens = std::min(kTileRows / params.group_heads + 1, job.request.rows.count);
      own.units = ceil_div(rows_of(params, job), int{kTileRows}) * params.kv_heads.value();
      own.longest = grains_of(keys_of(params, job, job.request.rows.count - tokens, tokens));
      own.shortest = grains_of(keys_of(params, job, 0, tokens));
      cost += static_cast<float>(own.units) * (mean_grains(own) + kItemGrains);
      longest = arch::max(longest, static_cast<float>(own.longest));
    }
    cost = tile::sum_over_lanes<tile::kWarpThreads>(cost);
    longest = tile::max_over_lanes<tile::kWarpThreads>(longest);

    const int all_blocks = arch::block_count();
    const bool has_many_waves =
        3 * longest * static_cast<float>(all_blocks) < cost + static_cast<float>(line);
    const float narrow =
        (has_many_waves ? kBiasWithManyWaves : kNarrowBias) * static_cast<float>(line);
    const int share =
        static_cast<int>(static_cast<float>(all_blocks) * narrow * arch::reciprocal(narrow + cost));
    if (lane == 0)
      cut_line(params, schedule, line, std::max(std::min(share + 1, all_blocks - 1), 1),
               kPartsBeside);
    arch::sync_warp();
    const int blocks = std::max(all_blocks - schedule.long_stretches, 1);
    const int slots = params.partials.slots - schedule.first_wide_slot();
    const float waves = longest * static_cast<float>(blocks) * arch::reciprocal(cost);
    const int piece = waves > 1 ? choose_piece(count, static_cast<int>(longest),
                                               static_cast<int>(waves), blocks, slots)
                                : kMaxTokens;
    const int items = place_wide(jobs, schedule, count, piece);
    if (lane == 0) schedule.wide_items = items;
    if (piece == kMaxTokens) cut_tail(schedule, count, static_cast<int>(longest), blocks, slots);
  }

  FOVEAL_DEVICE static float mean_grains(const WideJob& job) {
    return 0.5F * static_cast<float>(job.longest + job.shortest);
  }

  // The most grains in an item. Each lane tries one number of pieces for the longest unit.
  [[nodiscard]] FOVEAL_DEVICE int choose_piece(int count, int longest, int least_pieces, int blocks,
                                               int slots) const {
    const int lane = tile::lane_index();
    const int piece =
        lane == 0 ? kMaxTokens : ceil_div(longest, std::max(least_pieces - 1, 1) + lane);
    float items = 0;
    float partials = 0;
    float cost = 0;
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const WideJob job = wide[index];
      const float own =
          static_cast<float>(job.units) * static_cast<float>(ceil_div(job.longest, piece));
      items += own;
      partials += job.longest > piece ? own : 0;
      cost += static_cast<float>(job.units) * mean_grains(job);
    }
    cost += kItemGrains * items + kPartialGrains * partials;
    const auto waves = static_cast<float>(ceil_div(static_cast<int>(items), blocks));
    const float time = arch::max(waves * cost * arch::reciprocal(items),
                                 static_cast<float>(std::min(piece, longest)) + kItemGrains +
                                     (partials > 0 ? kPartialGrains : 0));
    return arch::shuffle(piece,
                         fastest_lane(partials <= static_cast<float>(slots) ? time : kInfinity));
  }

  // Returns the number of items. Those of jobs in pieces come first, so they number their slots.
  FOVEAL_DEVICE int place_wide(Jobs& jobs, Schedule& schedule, int count, int piece) const {
    int items = 0;
#pragma unroll 1
    for (int index = tile::lane_index(); index < count; index += tile::kWarpThreads) {
      const WideJob own = wide[index];
      jobs.all[own.job].pieces = static_cast<std::int16_t>(ceil_div(own.longest, piece));
    }
    arch::sync_warp();
#pragma unroll 1
    for (int index = tile::lane_index(); index < count; index += tile::kWarpThreads) {
      const WideJob own = wide[index];
      int begin = schedule.line;
#pragma unroll 2
      for (int other = 0; other < count; ++other) {
        const WideJob its = wide[other];
        const int its_items = its.units * jobs.all[its.job].pieces;
        if (its.longest + (other < index ? 1 : 0) > own.longest) begin += its_items;
      }
      const int size = own.units * jobs.all[own.job].pieces;
      schedule.places[own.job] = {begin, begin + size};
      items += size;
    }
    return arch::shuffle(tile::running_sum(items), tile::kWarpThreads - 1);
  }

  // The tail is the last wave of the longer jobs. The others, and short stretches, can fill it.
  FOVEAL_DEVICE void cut_tail(Schedule& schedule, int count, int longest, int blocks,
                              int slots) const {
    int items = 0;
    int shortest = kMaxTokens;
    auto filling = static_cast<float>(schedule.line - schedule.start_of(schedule.long_stretches));
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const WideJob job = wide[index];
      if (2 * job.longest > longest) {
        items += job.units;
        shortest = std::min(shortest, job.shortest);
      } else {
        filling += static_cast<float>(job.units) * (mean_grains(job) + kItemGrains);
      }
    }
    const int tail = items - quotient(items, blocks) * blocks;
    const int pieces = tile::lane_index() + 1;
    const float item = static_cast<float>(quotient(shortest + pieces - 1, pieces)) + kItemGrains +
                       (pieces > 1 ? kPartialGrains : 0);
    const float time =
        arch::max(static_cast<float>(quotient(tail * pieces + blocks - 1, blocks)) * item,
                  (static_cast<float>(tail * pieces) * item + filling) *
                      arch::reciprocal(static_cast<float>(blocks)));
    const int best = fastest_lane(pieces == 1 || tail * pieces <= slots ? time : kInfinity);
    if (tile::lane_index() == best && pieces > 1) {
      schedule.tail = {items - tail, items};
      schedule.tail_pieces = pieces;
    }
  }
};

}  // namespace foveal::gpu::paged::batch
