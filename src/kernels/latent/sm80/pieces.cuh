// Finds a block's share of the work, from the lengths on the device, and walks through its pieces.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/latent_problem.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/latent/sm80/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm80 {

inline constexpr int kSources = LatentProblem::kMostSources;

struct Piece {
  int request;  // -1 after the share's last piece
  int first_token;
  int tokens;
  int slot;  // of its partial results, or -1 if it is a whole unit
  Span steps;
  int own_steps;           // the unit's steps in the first source; the second one's follow
  Span visible[kSources];  // the rows that some token may see
  Span keys[kSources];     // those rows, or a list's entries
  Request requests[kSources];

  [[nodiscard]] FOVEAL_DEVICE int source_of(int step) const { return step < own_steps ? 0 : 1; }

  [[nodiscard]] FOVEAL_DEVICE int first_key(int step) const {
    return step < own_steps ? keys[0].begin + step * kStepKeys
                            : keys[1].begin + (step - own_steps) * kStepKeys;
  }
};

// It lives in shared memory. Places count steps from the start of the batch.
class Share {
 public:
  // All threads call this, and then synchronise.
  FOVEAL_DEVICE void find(const Params& params, int share) {
    const int requests = params.problem.requests();
    const int thread = arch::thread_index();
    const int each = ceil_div(requests, kThreads);
    const int first = std::min(thread * each, requests);
    const int end = std::min(first + each, requests);
    std::int64_t own = 0;
#pragma unroll 1
    for (int request = first; request < end; ++request) own += extent_of(params, request).cost();
    std::int64_t start = tile::running_sum(own);
    if (tile::lane_index() == tile::kWarpThreads - 1)
      warp_costs_[thread / tile::kWarpThreads] = start;
    arch::sync_block();
    start -= own;
    std::int64_t total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      total += warp_costs_[warp];
      if (warp < thread / tile::kWarpThreads) start += warp_costs_[warp];
    }

    const int shares = shares_for(params, total);
    if (share >= shares || total == 0) {
      if (thread == 0) place_ = end_ = 0;
      return;
    }
    const std::int64_t begin = total * share / shares;
    if (begin < start || begin >= start + own) return;
    total_ = total;
    shares_ = shares;
    place_ = begin;
    end_ = total * (share + 1) / shares;
    request_ = first;
    request_start_ = start;
  }

  // One thread calls this. Returns the piece's unit, if the piece begins one that is split.
  FOVEAL_DEVICE SplitUnit next(const Params& params, int share, Piece& piece) {
    piece.request = -1;
    while (place_ < end_) {
      const Extent extent = extent_of(params, request_);
      if (place_ >= request_start_ + extent.cost()) {
        request_start_ += extent.cost();
        ++request_;
        continue;
      }
      const auto unit = static_cast<int>((place_ - request_start_) / extent.unit_cost);
      const std::int64_t start = request_start_ + std::int64_t{unit} * extent.unit_cost;
      const std::int64_t stop = start + extent.unit_cost;
      const auto first = static_cast<int>(place_ - start);
      const bool may_split = params.split_units != nullptr;
      place_ = stop;
      if (first > 0 && !may_split) continue;

      const int steps = describe(params, extent.rows, unit, piece);
      const bool ends_unit = stop <= end_ || !may_split;
      const int last = ends_unit ? steps : static_cast<int>(end_ - start) - kUnitCost;
      piece.steps = Span{first - kUnitCost, last}.within({0, steps});
      piece.slot = first == 0 && ends_unit ? -1 : params.partial_slot(share, first == 0);
      if (first > 0 || ends_unit) break;
      const auto last_share = static_cast<int>((stop * shares_ - 1) / total_);
      return {piece.first_token, piece.tokens, share, last_share - share + 1};
    }
    return {};
  }

 private:
  // Starting and finishing a unit take about as long as this many steps.
  static constexpr int kUnitCost = 1;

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
    Extent extent{rows, (rows.count + unit_tokens - 1) / params.unit_tokens, kUnitCost};
#pragma unroll 1
    for (int i = 0; i < problem.source_count; ++i) {
      const LatentKeys& source = problem.sources[i];
      int keys = source.lists.length;
      if (source.has_table()) {
        const Request request = source.request(request_idx);
        const int first = source.visible_rows(request, std::max(rows.count - unit_tokens, 0)).begin;
        const int visible = source.visible_rows(request, rows.count - 1).end - first;
        if (!source.lists.present() || visible <= 0) keys = std::max(visible, 0);
      }
      extent.unit_cost += ceil_div(keys, kStepKeys);
    }
    return extent;
  }

  // Each share writes partial results, so short ones are only for reaching every SM.
  FOVEAL_DEVICE static int shares_for(const Params& params, std::int64_t total) {
    constexpr int kAmpleSteps = 8;
    const auto steps = static_cast<int>(std::min<std::int64_t>(total, kMaxTokens));
    if (steps / kAmpleSteps >= params.most_shares) return params.most_shares;
    return std::clamp(steps / params.least_share_steps, 1, params.busy_shares);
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
        const Request request = source.request(request_);
        params.log.record_if(audit::is_outside(source.batch.seq_lens[request_], source.most_tokens),
                             audit::Fault::seq_lens);
        piece.requests[i] = request;
        visible = {source.visible_rows(request, index).begin,
                   source.visible_rows(request, index + tokens - 1).end};
      }
      Span keys = visible;
      if (source.lists.present() && visible.size() > 0) {
        const TokenLists& lists = source.lists;
        keys = {0, lists.count(token)};
        params.log.record_if(
            lists.counts.present() && !problem.skips_bad_entries && lists.counts[token] != keys.end,
            audit::Fault::counts);
      }
      piece.visible[i] = visible;
      piece.keys[i] = keys;
      steps += ceil_div(std::max(keys.size(), 0), kStepKeys);
      if (i == 0) piece.own_steps = steps;
    }
    return steps;
  }

  std::int64_t warp_costs_[kWarps];
  std::int64_t total_;
  std::int64_t place_;
  std::int64_t end_;
  std::int64_t request_start_;
  int request_;
  int shares_;
};

}  // namespace foveal::gpu::latent::sm80
