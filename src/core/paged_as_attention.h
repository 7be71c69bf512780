#pragma once

#include "core/attention_problem.h"
#include "core/paged_problem.h"

namespace foveal {

// What a paged call has in common with a dense one. K and V are still the caches, and the batch and
// the lists are left to the back end.
constexpr AttentionProblem attention_without_batch(const PagedProblem& paged) {
  return {.device = paged.device,
          .heads = paged.heads,
          .kv_heads = paged.kv_heads,
          .head_dim = paged.head_dim,
          .value_dim = paged.value_dim,
          .q = paged.q,
          .k = paged.k.rows,
          .v = paged.v.rows,
          .outputs = paged.outputs,
          .k_scale = paged.k.scale,
          .v_scale = paged.v.scale,
          .options = paged.options,
          .batch_invariant = paged.batch_invariant};
}

}  // namespace foveal
