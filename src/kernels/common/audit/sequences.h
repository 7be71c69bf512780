// The offsets and lengths of an attention call, as the user gave them.
#pragma once

#include <array>

#include "core/attention_problem.h"
#include "core/views.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::audit {

struct Sequences {
  // The queries or the keys.
  struct Side {
    IndexVector offsets{};
    IndexVector lengths{};
    int tokens = 0;
    Fault offsets_fault{};
    Fault lengths_fault{};
  };

  Log log{};  // absent if there is nothing to audit
  int count = 0;
  std::array<Side, 2> sides{};
};

constexpr Sequences sequences_of(const AttentionProblem& problem, const Log& log) {
  if (!problem.is_ragged()) return {};
  return {log,
          problem.batch,
          {{{problem.cu_seqlens_q, problem.q_lens, problem.q_tokens, Fault::cu_seqlens_q,
             Fault::q_lens},
            {problem.cu_seqlens_k, problem.kv_lens, problem.kv_tokens, Fault::cu_seqlens_k,
             Fault::kv_lens}}}};
}

}  // namespace foveal::gpu::audit
