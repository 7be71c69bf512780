#pragma once

#include "core/delta_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::delta {

// Serves any problem, token by token. It needs no scratch memory.
void launch_recurrent(const DeltaProblem& problem, const audit::Log& log, const Context& context);

}  // namespace foveal::gpu::delta
