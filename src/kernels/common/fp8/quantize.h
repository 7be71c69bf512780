#pragma once

#include "core/quantize_problem.h"
#include "foveal/context.h"

namespace foveal::gpu {

// Only the token axis may be empty.
void launch_quantize(const QuantizeProblem& problem, int num_sms, const Context& context);

}  // namespace foveal::gpu
