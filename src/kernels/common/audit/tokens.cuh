// The audit of `select_tokens` and `score_tokens`.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "core/geometry.h"
#include "core/token_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"

namespace foveal::gpu::audit {

// Each of `count` ranges of keys goes to a warp, or to several if there are some to spare.
template <class RequestOf, class KeysOf>
FOVEAL_DEVICE void check_pages(const PagedBatch& batch, int count, const RequestOf& request_of,
                               const KeysOf& keys_of, const Log& log, const Team& team) {
  const int parts = std::max(team.warps / std::max(count, 1), 1);
  team.each_to_a_warp(count * parts, [&](int item) {
    const int index = request_of(item / parts);
    const Span keys = keys_of(item / parts);
    if (keys.size() <= 0) return;
    const bool found = Team{item % parts, parts}.finds(
        batch.column_of(keys.begin), batch.column_of(keys.end - 1) + 1,
        [&](int column) { return batch.page(index, column) < 0; });
    log.record_if(found, Fault::block_table);
  });
}

FOVEAL_DEVICE void check_spans(const TokenProblem& problem, const Log& log, const Team& team) {
  const KeySpans& spans = problem.spans;
  const PagedBatch& batch = problem.keys.batch;
  team.each_to_a_thread(batch.tokens, [&](int token) {
    const int start = spans.of(token).begin;
    log.record_if((spans.starts.present() && is_outside(spans.starts[token], spans.keys)) ||
                      is_outside(spans.ends[token], std::max(spans.most_end(start), start)),
                  Fault::seq_lens);
  });
  if (!problem.keys.has_table()) return;
  check_pages(
      batch, batch.tokens, [&](int token) { return token / batch.request_tokens; },
      [&](int token) { return spans.of(token); }, log, team);
}

FOVEAL_DEVICE void check(const TokenProblem& problem, const Log& log, const Team& team) {
  if (!log.present()) return;
  if (problem.spans.present()) return check_spans(problem, log, team);
  const LatentKeys& keys = problem.keys;
  const PagedBatch& batch = keys.batch;
  team.each_to_a_thread(batch.requests + 1, [&](int index) {
    if (batch.cu_seqlens_q.present()) {
      log.record_if(is_bad_offset(batch.cu_seqlens_q, index, batch.requests, batch.tokens),
                    Fault::cu_seqlens_q);
    }
    if (index == batch.requests || keys.query_rows(index).count == 0) return;
    log.record_if(is_outside(batch.seq_lens[index], keys.most_tokens), Fault::seq_lens);
  });
  const auto keys_of = [&](int index) {
    const Request request = keys.request(index);
    return request.rows.count > 0 ? keys.visible_rows(request, request.rows.count - 1) : Span{};
  };
  check_pages(batch, batch.requests, [](int index) { return index; }, keys_of, log, team);
}

}  // namespace foveal::gpu::audit
