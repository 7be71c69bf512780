#pragma once

#include "core/delta_problem.h"
#include "kernels/common/route.h"
#include "kernels/delta/chunked/params.h"

namespace foveal::gpu::delta::chunked {

// Whether the chunked kernels take these sizes, and have enough tokens to gain by it.
bool fits(const DeltaProblem& problem, const Target& target);

// `launch_pass` is one architecture's.
void launch(const DeltaProblem& problem, const Call& call,
            void (*launch_pass)(const Params&, void*));

}  // namespace foveal::gpu::delta::chunked
