#pragma once

#include "core/attention_problem.h"
#include "core/paged_as_attention.h"
#include "core/paged_problem.h"
#include "core/views.h"

namespace foveal::gpu::paged {

// For the kernels that serve both. K and V are still the caches, and the lists are left out.
inline AttentionProblem as_attention(const PagedProblem& paged) {
  const PagedBatch& batch = paged.batch;
  AttentionProblem problem = attention_without_batch(paged);
  problem.batch = batch.requests;
  problem.q_tokens = batch.tokens;
  problem.kv_tokens = batch.most_keys();
  problem.cu_seqlens_q = batch.cu_seqlens_q;
  problem.kv_lens = batch.seq_lens;
  if (!batch.cu_seqlens_q.present()) {
    problem.q_tokens = batch.request_tokens;
    for (Strides* const strides :
         {&problem.q.strides, &problem.outputs.out.strides, &problem.outputs.lse.strides}) {
      strides->batch = strides->token * batch.request_tokens;
    }
  }
  return problem;
}

}  // namespace foveal::gpu::paged
