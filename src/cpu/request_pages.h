#pragma once

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/paged_problem.h"

namespace foveal::cpu {

// A request with rows, and its part of the table. Validation has checked the pages that it reads.
struct RequestPages {
  int index;
  Request request;
  std::vector<int> pages;
};

inline std::vector<RequestPages> requests_of(const PagedBatch& batch) {
  std::vector<RequestPages> requests;
  for (int index = 0; index < batch.requests; ++index) {
    const Request request = batch.request(index);
    if (request.rows.count == 0) continue;
    const int columns = batch.table.present() ? ceil_div(request.keys, batch.page_size()) : 0;
    std::vector<int> pages(static_cast<std::size_t>(columns));
    for (int column = 0; column < columns; ++column) pages[column] = batch.page(index, column);
    requests.push_back({index, request, std::move(pages)});
  }
  return requests;
}

// The rows before the first request's and after the last one's.
inline std::array<TokenRange, 2> padding_of(const PagedBatch& batch) {
  if (!batch.cu_seqlens_q.present()) return {};
  const int end = batch.cu_seqlens_q.clamped(batch.requests, 0, batch.tokens);
  return {{{0, batch.cu_seqlens_q.clamped(0, 0, batch.tokens)}, {end, batch.tokens - end}}};
}

}  // namespace foveal::cpu
