// Where a block's inputs are, worked out once and kept in shared memory, and what preparers fetch
// from there ahead of a chunk's tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/storage.cuh"
#include "kernels/delta/chunked/stored_number.cuh"

namespace foveal::gpu::delta::chunked {

enum Input : std::uint8_t { kQueries, kKeys, kValues, kGates, kBetas };

template <bool Reverse>
FOVEAL_DEVICE void locate_inputs(InputRows (&inputs)[5], const DeltaProblem& problem,
                                 const Item<Reverse>& item) {
  const auto locate = [&](const Rows& rows, int head, int first, int width) {
    const int bytes = size_of(rows.dtype);
    const std::int64_t offset = rows.strides.offset(problem.batch_of(item.sequence), 0, head);
    return InputRows{static_cast<const char*>(rows.data) + (offset + first) * bytes,
                     rows.strides.token * bytes, width * bytes};
  };
  const int key_head = problem.key_head(item.head);
  inputs[kQueries] = locate(problem.q, key_head, 0, item.has_queries() ? problem.key_dim : 0);
  inputs[kKeys] = locate(problem.k, key_head, 0, problem.key_dim);
  inputs[kValues] = locate(problem.v, item.head, item.first_row, item.values);
  inputs[kGates] = locate(problem.g, item.head, 0, problem.gate.per_channel ? problem.key_dim : 0);
  inputs[kBetas] = locate(problem.beta, item.head, 0, 0);
}

// A slot is idle while it loads, so what it takes next waits in L2. Eight lanes take each input.
FOVEAL_DEVICE void prefetch_chunk(const InputRows (&inputs)[5], TokenRange tokens, int lane) {
  constexpr int kLineBytes = 128;
  const InputRows rows = inputs[lane / 8];
  const auto row = [&](int token) {
    return rows.data + (tokens.first + std::min(token, tokens.count - 1)) * rows.token_bytes;
  };
  const char* const early = row(lane % 8);
  const char* const late = row(lane % 8 + 8);
#pragma unroll 1
  for (int byte = 0; byte < rows.row_bytes; byte += kLineBytes) {
    arch::prefetch_global(early + byte);
    arch::prefetch_global(late + byte);
  }
}

// Lane j has token j's, and lanes past the chunk's end have the last token's.
struct TokenNumbers {
  StoredNumber beta;
  StoredNumber gate;  // only for a decay per head

  template <class Shared>
  FOVEAL_DEVICE void load(const DeltaProblem& problem, const Shared& shared, TokenRange tokens,
                          int lane) {
    const int token = tokens.first + std::min(lane, tokens.count - 1);
    const auto address = [&](Input input) {
      return shared.inputs[input].data + token * shared.inputs[input].token_bytes;
    };
    beta.load(address(kBetas), problem.beta.dtype);
    if constexpr (!Shared::kPerChannel) gate.load(address(kGates), problem.g.dtype);
  }
};

}  // namespace foveal::gpu::delta::chunked
