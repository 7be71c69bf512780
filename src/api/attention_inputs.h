// q, k and v, as every kind of softmax attention takes them.
#pragma once

#include "api/argument.h"
#include "core/attention_problem.h"

namespace foveal::api {

// Sets the device, the sizes but `batch`, and the three views. The ranks of q and k are already
// checked: 4, or 3 if packed.
void set_inputs(AttentionProblem& problem, const Argument& q, const Argument& k, const Argument& v);

}  // namespace foveal::api
