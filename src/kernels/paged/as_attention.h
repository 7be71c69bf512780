#pragma once

#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "core/views.h"

namespace foveal::gpu::paged {

// For the kernels that serve both. K and V are still the caches, and the lists are left out.
inline AttentionProblem as_attention(const PagedProblem& paged) {
  const PagedBatch& batch = paged.batch;
  AttentionProblem problem{.device = paged.device,
                           .batch = batch.requests,
                           .q_tokens = batch.tokens,
                           .kv_tokens = batch.most_keys(),
                           .heads = paged.heads,
                           .kv_heads = paged.kv_heads,
                           .head_dim = paged.head_dim,
                           .value_dim = paged.head_dim,
                           .q = paged.q,
                           .k = paged.k.rows,
                           .v = paged.v.rows,
                           .outputs = paged.outputs,
                           .k_scale = paged.k.scale,
                           .v_scale = paged.v.scale,
                           .scale = paged.scale,
                           .softcap = paged.softcap,
                           .window_left = paged.window_left,
                           .window_right = 0,
                           .sinks = paged.sinks,
                           .cu_seqlens_q = batch.cu_seqlens_q,
                           .kv_lens = batch.seq_lens};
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
