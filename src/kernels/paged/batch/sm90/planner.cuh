// The planner warp: draws tickets, and publishes their items, with a lane for each.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "kernels/paged/batch/sm90/jobs.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/schedule.cuh"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

template <class Shared>
class Planner {
 public:
  FOVEAL_DEVICE Planner(const Params& params, Shared& shared)
      : params_(params), shared_(shared), schedule_(shared.schedule) {}

  FOVEAL_DEVICE void run() {
    const int wide_tickets = schedule_.wide_tickets();
    const int tickets = schedule_.stretches + wide_tickets;
    for (int ticket = arch::block_index(); ticket < tickets; ticket = draw(ticket, tickets)) {
      const int item = ticket - schedule_.long_stretches;
      if (item < 0 || item >= wide_tickets) [[likely]] {
        take_stretch(item < 0 ? ticket : ticket - wide_tickets);
      } else {
        take_wide_item(item);
      }
    }
    publish(1, [](Work& work) { work.rows = 0; });
  }

 private:
  using Cursor = tile::RingCursor<kWorkSlots>;
  static constexpr int kTileGrains = Shared::kTileKeys / kGrain;
  static constexpr int kAtOnce = kWorkSlots / 2;

  // Item -1 has a phase that counts as complete.
  FOVEAL_DEVICE static Cursor place_of(unsigned item) {
    return {static_cast<int>(item % kWorkSlots), static_cast<int>(item / kWorkSlots % 2)};
  }

  template <class Fill>
  FOVEAL_DEVICE void publish(int count, const Fill& fill) {
    if (tile::lane_index() < count) {
      const Cursor at = place_of(published_ + tile::lane_index());
      shared_.work_ring.wait_empty(at);
      fill(shared_.work[at.slot]);
      arch::arrive(shared_.work_ring.full[at.slot]);
    }
    arch::sync_warp();
    published_ += count;
  }

  FOVEAL_DEVICE int draw(int ticket, int tickets) {
    const int blocks = arch::block_count();
    if (params_.tickets_drawn == nullptr || tickets <= blocks) return ticket + blocks;
    // A ticket drawn early would be denied to a block that falls idle sooner.
    const Cursor latest = place_of(published_ - 1);
    arch::wait(shared_.nearly_loaded[latest.slot], latest.lap_parity);
    const std::uint32_t drawn =
        tile::lane_index() == 0 ? arch::atomic_add(params_.tickets_drawn, 1) : 0;
    return blocks + tile::uniform(static_cast<int>(drawn));
  }

  [[nodiscard]] FOVEAL_DEVICE Span span_of(int job) const {
    return job < shared_.jobs.count ? schedule_.places[job] : Span{};
  }

  [[nodiscard]] FOVEAL_DEVICE int job_at(int place) const {
#pragma unroll 1
    for (int first = 0;; first += tile::kWarpThreads) {
      const Span span = span_of(first + tile::lane_index());
      const std::uint32_t lanes = arch::ballot(place >= span.begin && place < span.end);
      if (lanes != 0) return first + arch::lowest_bit(lanes);
    }
  }

  // A unit's first piece has a slot among the later half, so that the others' are adjacent.
  FOVEAL_DEVICE void take_stretch(int stretch) {
    const int end = schedule_.start_of(stretch + 1);
#pragma unroll 1
    for (int place = schedule_.start_of(stretch); place < end;) {
      const int first_job = job_at(place);
      const Span first_span = schedule_.places[first_job];
      const int unit = tile::lane_index() +
                       quotient(place - first_span.begin, first_span.size() / params_.kv_heads);
      const int job = first_job + unit / params_.kv_heads;
      const int head = unit % params_.kv_heads;
      const Span span = span_of(job);
      const int grains = span.size() / params_.kv_heads - params_.unit_grains;
      const int first = span.begin + head * (params_.unit_grains + grains) + params_.unit_grains;
      const int count = arch::lowest_bit(arch::ballot(grains <= 0 || first >= end) | 1U << kAtOnce);
      if (count == 0) return;
      publish(count, [&](Work& work) {
        const bool starts = first >= place;
        work.streams = true;
        work.is_first_piece = starts;
        work.pieces = starts ? schedule_.stretch_at(first + grains - 1) - stretch + 1 : 2;
        work.slot = starts ? schedule_.stretches + stretch : stretch;
        work.second_slot = stretch + 1;
        describe(work, job, head, 0, [&](int /*all*/) {
          return Span{std::max(place - first, 0), std::min(grains, end - first)};
        });
      });
      place = arch::shuffle(first + grains, count - 1);
    }
  }

  FOVEAL_DEVICE void take_wide_item(int item) {
    int piece = 0;
    int pieces = 1;
    int first_slot = schedule_.first_wide_slot();
    const Span tail = schedule_.tail;
    if (item >= tail.begin + tail.size() * schedule_.tail_pieces) {
      item -= tail.size() * (schedule_.tail_pieces - 1);
    } else if (item >= tail.begin) {
      pieces = schedule_.tail_pieces;
      piece = quotient(item - tail.begin, tail.size());
      item -= piece * tail.size();
      first_slot += (item - tail.begin) * pieces;
    }
    const int job = job_at(schedule_.line + item);
    const int heads = params_.kv_heads.value();
    const int tiles = ceil_div<unsigned>(rows_of(params_, shared_.jobs.all[job]), kTileRows);
    const int before = schedule_.places[job].begin - schedule_.line;
    int unit = item - before;
    if (shared_.jobs.all[job].pieces > 1) {
      pieces = shared_.jobs.all[job].pieces;
      piece = quotient(unit, tiles * heads);
      unit -= piece * tiles * heads;
      first_slot += before + unit * pieces;
    }

    // Heads go one by one for L2's sake, but in the last two waves all the longest tiles go first.
    const int left = tiles * heads - 1 - unit;
    const int band = std::min(quotient(2 * arch::block_count() - 1, tiles) + 1, heads);
    const bool in_band = left < band * tiles;
    const int major = quotient(left, in_band ? band : tiles);
    const int minor = left - major * (in_band ? band : tiles);
    const int head = in_band ? minor : major;
    const int row_tile = in_band ? major : minor;

    publish(1, [&](Work& work) {
      work.streams = false;
      work.is_first_piece = piece == 0;
      work.pieces = pieces;
      work.slot = first_slot + piece;
      work.second_slot = first_slot + 1;
      describe(work, job, head, row_tile * kTileRows, [&](int all) {
        const int key_tiles = ceil_div<unsigned>(all, kTileGrains);
        const int least = quotient(key_tiles, pieces);
        const int longer = key_tiles - least * pieces;
        const auto start = [&](int index) {
          return std::min((index * least + std::min(index, longer)) * kTileGrains, all);
        };
        return Span{start(piece), start(piece + 1)};
      });
    });
  }

  // Fills in the rest. `choose(all)` picks from all the unit's grains.
  template <class Choose>
  FOVEAL_DEVICE void describe(Work& work, int job_idx, int kv_head, int first_row,
                              const Choose& choose) const {
    const Job job = shared_.jobs.all[job_idx];
    const int rows = std::min(rows_of(params_, job) - first_row, int{kTileRows});
    const Span of_first = keys_of(params_, job, first_row / params_.group_heads);
    const Span of_last = keys_of(params_, job, (first_row + rows - 1) / params_.group_heads);
    const Span grains = choose(grains_of({of_first.begin, of_last.end}));
    const int first_key = (of_first.begin & -kGrain) + grains.begin * kGrain;
    const Span keys{std::max(first_key, of_first.begin),
                    std::min(first_key + grains.size() * kGrain, of_last.end)};
    work.rows = rows;
    work.tiles = std::max<int>(ceil_div<unsigned>(grains.size(), kTileGrains), 1);
    work.first_row = first_row;
    work.job = job_idx;
    work.keys = keys;
    work.clear = {std::max(of_last.begin, keys.begin), std::min(of_first.end, keys.end)};
    work.first_key = first_key;
    work.table_row = shared_.jobs.table_row(params_, job_idx);
    work.kv_head = kv_head;
    // A stale maximum would let one request's scores change the last bits of another's result.
    work.is_exact = params_.adjusts_scores || job_idx >= params_.problem.batch.requests;
  }

  const Params& params_;
  Shared& shared_;
  const Schedule& schedule_;
  unsigned published_ = 0;
};

}  // namespace foveal::gpu::paged::batch
