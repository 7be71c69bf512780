// Audits of calls on a paged cache. Only what a call reads must make sense: servers leave anything
// in the rest. The decode kernels check pages and lists themselves, as they hold them anyway.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "core/score_options.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/token_owner.cuh"

namespace foveal::gpu::audit {

// The offsets, and the lengths of the requests that have rows.
FOVEAL_DEVICE void check_requests(const PagedBatch& batch, const Log& log, const Team& team,
                                  Fault length_fault = Fault::seq_lens) {
  team.each_to_a_thread(batch.requests + 1, [&](int index) {
    if (batch.cu_seqlens_q.present()) {
      log.record_if(is_bad_offset(batch.cu_seqlens_q, index, batch.requests, batch.tokens),
                    Fault::cu_seqlens_q);
    }
    if (index == batch.requests) return;
    const int rows = batch.request(index).rows.count;
    if (rows == 0) return;
    const int most = batch.most_keys();
    if (batch.seq_lens.present()) {
      log.record_if(is_outside(batch.seq_lens[index], most), length_fault);
    }
    if (batch.prefix_lens.present()) {
      log.record_if(
          is_outside(batch.prefix_lens[index], batch.seq_lens.present() ? most : most - rows),
          Fault::prefix_lens);
    }
  });
}

// The pages of all keys that a request's rows can see. Spare warps share a request's columns.
FOVEAL_DEVICE void check_pages(const PagedBatch& batch, const ScoreOptions& options, const Log& log,
                               const Team& team) {
  if (batch.requests == 0) return;
  const int parts = std::max(team.warps / batch.requests, 1);
  team.each_to_a_warp(batch.requests * parts, [&](int item) {
    const int index = item / parts;
    const Request request = batch.request(index);
    const auto [begin, end] = request.visible_keys(options, 0, request.rows.count);
    if (request.rows.count == 0 || begin >= end) return;
    const bool found =
        Team{item % parts, parts}.finds(batch.column_of(begin), batch.column_of(end - 1) + 1,
                                        [&](int column) { return batch.page(index, column) < 0; });
    log.record_if(found, Fault::block_table);
  });
}

// The lists' live entries, and the pages of those in which their token can see a key.
FOVEAL_DEVICE void check_lists(const PagedProblem& problem, const Log& log, const Team& team) {
  const PagedBatch& batch = problem.batch;
  team.each_to_a_warp(batch.tokens, [&](int token) {
    const TokenOwner owner = owner_of(batch, token);
    const int begin =
        owner.request.visible_keys(problem.options, token - owner.request.rows.first).begin;
    const int entries = problem.lists.live_entries(owner.key_end);
#pragma unroll 1
    for (std::int64_t place = tile::lane_index(); place < std::int64_t{problem.kv_heads} * entries;
         place += tile::kWarpThreads) {
      const std::int64_t block = problem.lists.value(token, static_cast<int>(place / entries),
                                                     static_cast<int>(place % entries));
      log.record_if(block >= batch.table_columns, Fault::paged_blocks);
      if (block < 0 || block >= batch.table_columns) continue;
      const int first = static_cast<int>(block) * kListBlockKeys;
      const bool seen = std::max(first, begin) < std::min(first + kListBlockKeys, owner.key_end);
      log.record_if(seen && batch.page(owner.index, static_cast<int>(block)) < 0,
                    Fault::block_table);
    }
  });
}

FOVEAL_DEVICE void check(const PagedProblem& problem, const Log& log, const Team& team) {
  check_requests(problem.batch, log, team);
  if (problem.lists.present()) {
    check_lists(problem, log, team);
  } else {
    check_pages(problem.batch, problem.options, log, team);
  }
}

// For a problem with a table.
FOVEAL_DEVICE void check(const SelectProblem& problem, const Log& log, const Team& team) {
  check_requests(problem.batch, log, team);
  check_pages(problem.batch, ScoreOptions{.window_right = 0}, log, team);
}

}  // namespace foveal::gpu::audit
