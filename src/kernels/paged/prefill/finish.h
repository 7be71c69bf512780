#pragma once

#include "core/paged_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::paged::prefill {

// It follows a kernel of the same call, and the batch has a request.
void launch_finish(const PagedProblem& problem, const Call& call);

}  // namespace foveal::gpu::paged::prefill
