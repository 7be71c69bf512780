// Finds a block's share of the work, from the lengths on the device, and walks through its pieces.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/latent_problem.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/latent/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::latent {

inline constexpr int kSources = LatentProblem::kMostSources;

FOVEAL_DEVICE void prefetch(const IndexVector& indices, std::int64_t offset) {
  arch::prefetch_global(indices.narrow != nullptr
                            ? static_cast<const void*>(indices.narrow + offset)
                            : indices.wide + offset);
}

struct Piece {
  int request = 0;  // -1 after the share's last piece
  int first_token = 0;
  int tokens = 0;
  int slot = 0;  // of its partial results, or -1 if it is a whole unit
  Span steps{};
  int own_steps = 0;         // the unit's steps in the first source; the second one's follow
  Span visible[kSources]{};  // the rows that some token may see
  Span keys[kSources]{};     // those rows, or a list's entries
  Request requests[kSources]{};

  [[nodiscard]] FOVEAL_DEVICE int source_of(int step) const { return step < own_steps ? 0 : 1; }

  [[nodiscard]] FOVEAL_DEVICE int first_key(int step) const {
    return step < own_steps ? keys[0].begin + step * kStepKeys
                            : keys[1].begin + (step - own_steps) * kStepKeys;
  }
};

// It lives in shared memory. Places count steps from the start of the batch. A block's first copy
// waits for `find` and `next`, so whatever can come later is in `announce`.
class Share {
 public:
  // All threads call this, and then synchronise.
  FOVEAL_DEVICE void find(const Params& params, int share) {
    if (params.regular_cost > 0) return find_regular(params, share);
    const int requests = params.problem.requests();
    const int thread = arch::thread_index();
    const int each = ceil_div(requests, kThreads);
    const int first = std::min(thread * each, requests);
    const int end = std::min(first + each, requests);
    std::int64_t own = 0;
#pragma unroll 1
    for (int request = first; request < end; ++request) own += extent_of(params, request).cost();
    std::int64_t start = tile::running_sum(own);
    if (tile::lane_index() == tile::kWarpThreads - 1 && thread < kThreads)
      warp_costs_[thread / tile::kWarpThreads] = start;
    arch::sync_block();
    start -= own;
    std::int64_t total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      total += warp_costs_[warp];
      if (warp < thread / tile::kWarpThreads) start += warp_costs_[warp];
    }
    const Cuts cuts(params, total);
    const std::int64_t begin = cuts.start_of(share);
    if (begin < total ? begin >= start && begin < start + own : thread == 0)
      set(cuts, share, first, start);
  }

  // One thread calls this.
  FOVEAL_DEVICE void next(const Params& params, int share, Piece& piece) {
    piece.request = -1;
    while (place_ < end_) {
      const Extent extent = extent_of(params, request_);
      if (place_ >= request_start_ + extent.cost()) {
        request_start_ += extent.cost();
        ++request_;
        continue;
      }
      int unit = 0;
      if (extent.units > 1) unit = static_cast<int>((place_ - request_start_) / extent.unit_cost);
      const std::int64_t start = request_start_ + std::int64_t{unit} * extent.unit_cost;
      const auto first = static_cast<int>(place_ - start);
      const bool may_split = params.split_units != nullptr;
      place_ = start + extent.unit_cost;
      if (first > 0 && !may_split) continue;

      const int steps = describe(params, extent.rows, unit, piece);
      const bool ends_unit = place_ <= end_ || !may_split;
      const int last = ends_unit ? steps : static_cast<int>(end_ - start) - kUnitCost;
      piece.steps = Span{first - kUnitCost, last}.within({0, steps});
      piece.slot = first == 0 && ends_unit ? -1 : params.partial_slot(share, first == 0);
      return;
    }
  }

  // One thread calls this for each piece. It audits a unit, and tells the merge if that is split.
  FOVEAL_DEVICE void announce(const Params& params, int share, const Piece& piece) const {
    const LatentProblem& problem = params.problem;
    if (piece.slot == params.partial_slot(share, false)) return;
#pragma unroll 1
    for (int i = 0; i < problem.source_count; ++i) {
      const LatentKeys& source = problem.sources[i];
      params.log.record_if(
          source.has_table() &&
              audit::is_outside(source.batch.seq_lens[piece.request], source.most_tokens),
          audit::Fault::seq_lens);
      params.log.record_if(source.lists.counts.present() && !problem.skips_bad_entries &&
                               piece.visible[i].size() > 0 &&
                               source.lists.counts[piece.first_token] != piece.keys[i].end,
                           audit::Fault::counts);
    }
    if (params.split_units == nullptr) return;
    SplitUnit unit{};
    if (piece.slot >= 0)
      unit = {piece.first_token, piece.tokens, share, cuts_.share_of(place_ - 1) - share + 1};
    if (params.entries_are_tokens) {
#pragma unroll 1
      for (int i = 0; i < piece.tokens; ++i)
        params.split_units[piece.first_token + i] = i == 0 ? unit : SplitUnit{};
    } else if (piece.slot >= 0) {
      params.split_units[share] = unit;
    }
  }

 private:
  // Where the shares start. Each writes partial results, so short ones are only for reaching every
  // SM. A double holds these numbers exactly, and divides them sooner than integers would.
  struct Cuts {
    std::int64_t total;
    int shares;
    double length;

    Cuts() = default;

    FOVEAL_DEVICE Cuts(const Params& params, std::int64_t cost) : total(cost) {
      constexpr int kAmpleSteps = 4;
      const auto steps = static_cast<int>(std::min<std::int64_t>(total, kMaxTokens));
      shares = steps >= params.most_shares * kAmpleSteps
                   ? params.most_shares
                   : std::clamp(steps >> params.least_steps_shift, 1, params.busy_shares);
      length = static_cast<double>(total) / shares;
    }

    [[nodiscard]] FOVEAL_DEVICE std::int64_t start_of(int share) const {
      constexpr double kRoundingError = 1e-3;
      return share < shares ? static_cast<std::int64_t>(length * share + kRoundingError) : total;
    }

    [[nodiscard]] FOVEAL_DEVICE int share_of(std::int64_t place) const {
      int share =
          std::max(static_cast<int>(static_cast<float>(place) / static_cast<float>(length)) - 1, 0);
      while (start_of(share + 1) <= place) ++share;
      return share;
    }
  };

  // Each of a request's units is reckoned to cost as much as its longest.
  struct Extent {
    TokenRange rows;
    int units;
    int unit_cost;

    [[nodiscard]] FOVEAL_DEVICE std::int64_t cost() const {
      return std::int64_t{units} * unit_cost;
    }
  };

  FOVEAL_DEVICE static Extent extent_of(const Params& params, int request_idx) {
    const LatentProblem& problem = params.problem;
    const TokenRange rows = problem.sources[0].query_rows(request_idx);
    const int unit_tokens = params.unit_tokens.value();
    Extent extent{rows, (rows.count + unit_tokens - 1) / params.unit_tokens, params.regular_cost};
    if (params.regular_cost > 0) return extent;
    extent.unit_cost = kUnitCost;
#pragma unroll 1
    for (int i = 0; i < problem.source_count; ++i) {
      const LatentKeys& source = problem.sources[i];
      int keys = source.lists.length;
      if (source.has_table()) {
        const int all =
            source.batch.seq_lens.clamped(request_idx, 0, source.most_tokens) / source.ratio;
        if (keys == 0 || all == 0) keys = std::min(all, source.window_left + unit_tokens);
      }
      extent.unit_cost += (keys + kStepKeys - 1) / kStepKeys;
    }
    return extent;
  }

  FOVEAL_DEVICE void set(const Cuts& cuts, int share, int request, std::int64_t request_start) {
    cuts_ = cuts;
    place_ = cuts.start_of(share);
    end_ = cuts.start_of(share + 1);
    request_ = request;
    request_start_ = request_start;
  }

  // The lists and the table are asked for now, so that they arrive with the lengths.
  FOVEAL_DEVICE void find_regular(const Params& params, int share) {
    constexpr int kLineEntries = 32;
    const LatentProblem& problem = params.problem;
    const Extent extent = extent_of(params, 0);
    const auto request_cost = static_cast<int>(extent.cost());
    const Cuts cuts(params, std::int64_t{request_cost} * problem.requests());
    const auto begin = static_cast<int>(cuts.start_of(share));
    const int request = begin / request_cost;
    const int thread = arch::thread_index();
    if (thread == 0) set(cuts, share, request, std::int64_t{request} * request_cost);
    const int source_idx = thread / tile::kWarpThreads - 1;
    if (source_idx < 0 || source_idx >= problem.source_count || begin >= cuts.total) return;
    const LatentKeys& source = problem.sources[source_idx];
    const PagedBatch& batch = source.batch;
    const int column = tile::lane_index() * kLineEntries;
    if (column < batch.table_columns)
      prefetch(batch.table, request * batch.table_stride + column * batch.table.stride);
    // With lists, a unit is one token.
    const TokenLists& lists = source.lists;
#pragma unroll 1
    for (int entry = column; entry < std::min(lists.length, 2 * tile::kWarpThreads * kLineEntries);
         entry += tile::kWarpThreads * kLineEntries) {
      prefetch(lists.entries,
               begin / extent.unit_cost * lists.token_stride + entry * lists.entries.stride);
    }
  }

  // Returns the unit's steps.
  FOVEAL_DEVICE int describe(const Params& params, TokenRange rows, int unit, Piece& piece) const {
    const LatentProblem& problem = params.problem;
    const int index = unit * params.unit_tokens.value();
    const int token = rows.first + index;
    const int tokens = std::min(params.unit_tokens.value(), rows.count - index);
    piece.request = request_;
    piece.first_token = token;
    piece.tokens = tokens;
    int steps = 0;
#pragma unroll 1
    for (int i = 0; i < problem.source_count; ++i) {
      const LatentKeys& source = problem.sources[i];
      Span visible{0, std::numeric_limits<int>::max()};
      if (source.has_table()) {
        const int length = source.batch.seq_lens.clamped(request_, 0, source.most_tokens);
        const Request request{rows, length, length - rows.count};
        piece.requests[i] = request;
        visible = {source.visible_rows(request, index).begin,
                   source.visible_rows(request, index + tokens - 1).end};
      }
      Span keys = visible;
      if (source.lists.present() && visible.size() > 0) keys = {0, source.lists.count(token)};
      piece.visible[i] = visible;
      piece.keys[i] = keys;
      steps += ceil_div(std::max(keys.size(), 0), kStepKeys);
      if (i == 0) piece.own_steps = steps;
    }
    return steps;
  }

  std::int64_t warp_costs_[kWarps];
  Cuts cuts_;
  std::int64_t place_;
  std::int64_t end_;
  std::int64_t request_start_;
  int request_;
};

}  // namespace foveal::gpu::latent
