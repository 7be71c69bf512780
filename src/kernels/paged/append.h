#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::paged {

void launch_append(const AppendProblem& problem, const audit::Log& log, const Context& context);

}  // namespace foveal::gpu::paged
