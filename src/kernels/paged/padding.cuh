// The rows of a packed batch that belong to no request get 0 and -inf.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/common/split_join.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged {

// 0 if the call has none to write.
inline int padding_blocks(const PagedProblem& problem, int num_sms) {
  constexpr int kBlockTokens = 16;
  if (!problem.writes_padding || !problem.batch.cu_seqlens_q.present()) return 0;
  return std::min(ceil_div(problem.batch.tokens, kBlockTokens), num_sms);
}

// A block takes a token at a time.
template <int Warps>
FOVEAL_DEVICE void write_padding(const PagedProblem& problem, int block, int blocks) {
  const PagedBatch& batch = problem.batch;
  const int begin = batch.cu_seqlens_q.clamped(0, 0, batch.tokens);
  const int owned = batch.cu_seqlens_q.clamped(batch.requests, begin, batch.tokens) - begin;
  const Rows& out = problem.outputs.out;
  const RowScalars& lse = problem.outputs.lse;
  for (int index = block; index < batch.tokens - owned; index += blocks) {
    const int token = index < begin ? index : index + owned;
    for (int head = arch::thread_index() / tile::kWarpThreads; head < problem.heads;
         head += Warps) {
      for (int channel = tile::lane_index() * kQuadChannels; channel < problem.value_dim;
           channel += tile::kWarpThreads * kQuadChannels) {
        tile::store_as<kQuadChannels>(out.data, out.dtype,
                                      out.strides.offset(0, token, head) + channel, {});
      }
      if (lse.data != nullptr && tile::lane_index() == 0)
        lse.data[lse.strides.offset(0, token, head)] = -kInfinity;
    }
  }
}

}  // namespace foveal::gpu::paged
