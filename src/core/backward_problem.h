// Calls of the backward passes, after validation.
//
// With P = exp(logits - lse) over the visible keys, and delta = d_out . out - d_lse for each row:
//   d_v = P^T d_out      dS = P * (d_out v^T - delta) * d logit / d score
//   d_q = dS k           d_k = dS^T q           d_sinks = -sum of exp(sink - lse) * delta
// Rows that see no key, and keys that no row sees, get zeros. For a large LSE, see large_lse.h.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

struct InputGradients {
  Rows q{};  // the three have one type: the inputs', or fp32
  Rows k{};
  Rows v{};
};

// [batch, query, head, key], of fp32, fp16 or bf16: the gradient by the logits, summed along each
// axis whose stride is 0. Hidden pairs add nothing. Null data means absent.
struct MaskGradient {
  void* data = nullptr;
  DType dtype = DType::float32;
  Strides strides{};
  std::int64_t key_stride = 0;
};

struct BackwardProblem {
  // Never FP8. `outputs` is only read. Its `out` is normalised, even with row statistics.
  AttentionProblem attention{};
  Rows d_out{};        // of out's type
  RowScalars d_lse{};  // 0 if absent
  InputGradients gradients{};
  float* d_sinks = nullptr;  // [heads], adjacent, if wanted
  bool deterministic = false;

  // A back end's scratch.
  RowScalars sink_shares{};  // each row's term of d_sinks
  // A power of two that each row of d_out was divided by to fit fp16, and that its weights make up.
  RowScalars lifts{};

  MaskGradient d_mask{};  // on a GPU it has a kernel of its own, so routes may ignore it
};

struct VideoBackwardProblem {
  VideoProblem
      video{};  // with the caller's lists; `out` is the whole sum, the LSE the fine stage's
  Rows d_out{};
  InputGradients gradients{};  // of the inputs' type
  Rows d_gate{};               // if wanted; it does not broadcast
  bool deterministic = false;
};

}  // namespace foveal
