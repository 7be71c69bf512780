// A batch's jobs, which every block works out for itself.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/paged/batch/sm90/params.h"

namespace foveal::gpu::paged::batch {

inline constexpr int kMostJobs = kMostRequests + kMostGroups;

struct alignas(8) Job {
  // A group's rows are among the grouped tokens, and come after all its keys.
  Request request;
  int first_key;               // earlier ones are its group's
  std::int16_t first_grouped;  // a member's place among the grouped tokens, or -1
  std::int16_t pieces;         // of each unit, in a wide job
};

struct alignas(16) RowPlace {
  int token;
  int head;
  int position;
  std::int16_t request;
  std::int16_t grouped;  // its token's place among the grouped ones, or -1
};

struct Jobs {
  Job all[kMostJobs];  // the requests, and then the groups
  std::int16_t owners[kMostGroupedTokens];
  int count;

  // The request whose table the job follows.
  [[nodiscard]] FOVEAL_DEVICE int table_row(const Params& params, int job) const {
    return job < params.problem.batch.requests ? job : owners[all[job].request.rows.first];
  }

  [[nodiscard]] FOVEAL_DEVICE RowPlace place(const Params& params, int job, int kv_head,
                                             int row) const {
    int index = row / params.group_heads;
    if (job >= params.problem.batch.requests) {
      index += all[job].request.rows.first;
      job = owners[index];
      index -= all[job].first_grouped;
    }
    const Job& own = all[job];
    return {own.request.rows.first + index,
            kv_head * params.group_heads.value() + row % params.group_heads,
            own.request.first_position + index, static_cast<std::int16_t>(job),
            static_cast<std::int16_t>(own.first_grouped < 0 ? -1 : own.first_grouped + index)};
  }
};

FOVEAL_DEVICE int rows_of(const Params& params, const Job& job) {
  return job.request.rows.count * params.group_heads.value();
}

// Those of `keys` that the token at `position` sees. It is `window_at` in 32 bits.
FOVEAL_DEVICE Span keys_at(const Params& params, int position, Span keys) {
  const auto clamped = [&](int key) { return std::max(std::min(key, +keys.end), +keys.begin); };
  return {clamped(position - params.window_left), clamped(position + params.window_right + 1)};
}

FOVEAL_DEVICE Span keys_of(const Params& params, const Job& job, int token) {
  return keys_at(params, job.request.first_position + token, {job.first_key, job.request.keys});
}

// What some of the job's `tokens` tokens from `first` see.
FOVEAL_DEVICE Span keys_of(const Params& params, const Job& job, int first, int tokens) {
  return {keys_of(params, job, first).begin, keys_of(params, job, first + tokens - 1).end};
}

struct GroupFinder {
  struct Membership {
    int leader;  // the group's first request
    int tokens_before;
    int group_tokens;  // 0 without a group
    int keys;
  };

  Match matches[kMostRequests];
  Membership memberships[kMostRequests];

  // All the block's threads call it, once `matches` is filled.
  FOVEAL_DEVICE void form_groups(const Params& params, Jobs& jobs) {
    const int requests = params.problem.batch.requests;
    const int own = arch::thread_index();
    if (own < requests) memberships[own] = find_membership(jobs, own, requests);
    arch::sync_block();
    if (own < requests) join(params, jobs, own);
    arch::sync_block();
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE Membership find_membership(const Jobs& jobs, int own,
                                                         int requests) const {
    const Match match = matches[own];
    Membership result{own, 0, 0, match.keys};
    if (match.group < 0) return result;
#pragma unroll 4
    for (int other = 0; other < requests; ++other) {
      const Match its = matches[other];
      const int tokens = jobs.all[other].request.rows.count;
      if (its.group != match.group) continue;
      result.leader = std::min(result.leader, other);
      result.tokens_before += other < own ? tokens : 0;
      result.group_tokens += tokens;
      result.keys = std::min(result.keys, its.keys);
    }
    if (result.group_tokens == jobs.all[own].request.rows.count) result.group_tokens = 0;
    return result;
  }

  // The members of groups that find no room stay on their own.
  FOVEAL_DEVICE void join(const Params& params, Jobs& jobs, int own) const {
    const Membership membership = memberships[own];
    if (membership.group_tokens == 0) return;
    int rank = 0;
    int first = 0;
#pragma unroll 4
    for (int other = 0; other < membership.leader; ++other) {
      const Membership its = memberships[other];
      if (its.leader != other || its.group_tokens == 0) continue;
      ++rank;
      first += its.group_tokens;
    }
    if (rank >= kMostGroups || first + membership.group_tokens > params.partials.grouped_tokens)
      return;
    Job& job = jobs.all[own];
    job.first_key = membership.keys;
    job.first_grouped = static_cast<std::int16_t>(first + membership.tokens_before);
#pragma unroll 1
    for (int token = 0; token < job.request.rows.count; ++token)
      jobs.owners[job.first_grouped + token] = static_cast<std::int16_t>(own);
    if (own != membership.leader) return;
    jobs.all[params.problem.batch.requests + rank] = {
        {{first, membership.group_tokens}, membership.keys, membership.keys}, 0, -1, 1};
    arch::atomic_add(reinterpret_cast<std::uint32_t*>(&jobs.count), 1);
  }
};

}  // namespace foveal::gpu::paged::batch
