// q, k and v, as every kind of softmax attention takes them.
#pragma once

#include "api/argument.h"
#include "api/outputs.h"
#include "core/attention_problem.h"
#include "foveal/attention.h"

namespace foveal::api {

// Sets the device, the sizes but `batch`, and the three views. The ranks of q and k are already
// checked: 4, or 3 if packed.
void set_inputs(AttentionProblem& problem, const Argument& q, const Argument& k, const Argument& v);

void require_whole_groups(const Argument& q, const Argument& k);
float checked_softcap(float softcap);
AlibiSlopes checked_slopes(const std::optional<Tensor>& slopes, int sequences, int heads,
                           const Outputs& outputs);

// An open side becomes kUnbounded.
Window checked_window(Window window);

}  // namespace foveal::api
