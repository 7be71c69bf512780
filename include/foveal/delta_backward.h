// The delta rule's backward pass. A name that starts with d_ is the loss's gradient with respect to
// the tensor of that name, and has its shape.
#pragma once

#include <optional>

#include "foveal/context.h"
#include "foveal/delta_rule.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

struct DeltaRuleGradients {
  Tensor d_out;                           // of q's type
  std::optional<Tensor> d_final_state{};  // [N, HV, V, K]; zeros if absent

  // Results, each of its input's type. Every element is written.
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_g;
  Tensor d_beta;

  // Results that are computed only if given.
  std::optional<Tensor> d_initial_state{};  // [N, HV, V, K], of any type and strides
  std::optional<Tensor> d_A_log{};          // these two are fp32 and contiguous
  std::optional<Tensor> d_dt_bias{};
};

// `forward` holds the forward call's arguments, which must have no slots. Of that call's results it
// reads only `saved`, which may be absent. The gradients repeat bit for bit.
FOVEAL_API void delta_rule_backward(const DeltaRuleArgs& forward,
                                    const DeltaRuleGradients& gradients,
                                    const Context& context = {});

}  // namespace foveal
