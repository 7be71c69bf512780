// Finds a token's request, for kernels that start from the token.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "core/tile_slots.h"

namespace foveal::gpu {

struct TokenOwner {
  int index = -1;  // of the request; -1 for a padding row
  Request request{};
  int key_end = 0;  // of the token
};

FOVEAL_DEVICE int find_request(const PagedBatch& batch, int token) {
  if (!batch.cu_seqlens_q.present()) {
    return std::min(token / batch.request_tokens, batch.requests - 1);
  }
  return last_start_by(token, batch.requests, [&](int index) { return batch.cu_seqlens_q[index]; });
}

FOVEAL_DEVICE TokenOwner owner_of(const PagedBatch& batch, int token) {
  if (batch.requests == 0) return {};
  const int index = find_request(batch, token);
  const Request request = batch.request(index);
  const int row = token - request.rows.first;
  if (row < 0 || row >= request.rows.count) return {};
  return {index, request, request.key_end(row)};
}

}  // namespace foveal::gpu
