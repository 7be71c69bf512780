#pragma once

#include "core/extend_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::paged {

void launch_extend(const ExtendProblem& problem, int num_sms, const Context& context);

}  // namespace foveal::gpu::paged
