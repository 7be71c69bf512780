#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::paged {

void launch_append(const AppendProblem& problem, const Context& context);

}  // namespace foveal::gpu::paged
