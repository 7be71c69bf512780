// Backward passes. Each takes the forward call's arguments, whose `out` and `lse` now hold that
// call's results and are only read. A name that starts with d_ is the loss's gradient with respect
// to the tensor of that name, and has its shape.
#pragma once

#include <optional>

#include "foveal/attention.h"
#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"
#include "foveal/video.h"

namespace foveal {

struct AttentionGradients {
  Tensor d_out;                   // of out's type
  std::optional<Tensor> d_lse{};  // fp32

  // Results. The three have one type: the inputs', or fp32. Every element is written.
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  std::optional<Tensor> d_sinks{};  // fp32

  bool deterministic = false;  // repeat bit for bit, which is slower on some GPUs

  // For a share of the keys: the merged state's. They keep the sum that a huge LSE has lost.
  std::optional<RowStatistics> statistics{};

  // A result, for an additive mask: fp32, fp16 or bf16. It has the mask's shape, and so is summed
  // along the axes on which that broadcasts.
  std::optional<Tensor> d_mask{};
};

struct VideoGradients {
  Tensor d_out;  // of out's type

  // Results, of the inputs' type.
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  std::optional<Tensor> d_gate{};  // shaped like out: the caller sums where the gate broadcasts

  bool deterministic = false;
};

// ALiBi's slopes get no gradient. If `out` and `lse` are merged over more keys than k holds, the
// results are these keys' share of the whole gradient.
FOVEAL_API void attention_backward(const AttentionArgs& forward,
                                   const AttentionGradients& gradients,
                                   const Context& context = {});

// `forward.blocks` holds the tiles that the forward call used; the choice is a constant.
FOVEAL_API void video_sparse_attention_backward(const VideoSparseAttentionArgs& forward,
                                                const VideoGradients& gradients,
                                                const Context& context = {});

}  // namespace foveal
