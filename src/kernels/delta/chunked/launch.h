#pragma once

#include "core/delta_problem.h"
#include "foveal/context.h"
#include "kernels/common/target.h"

namespace foveal::gpu::delta::chunked {

// Whether the chunked kernel can serve the problem, and has enough tokens to gain by it.
bool suits(const DeltaProblem& problem);

void launch(const DeltaProblem& problem, const Target& target, const Context& context);

}  // namespace foveal::gpu::delta::chunked
