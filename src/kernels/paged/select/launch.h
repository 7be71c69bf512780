#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::paged::select {

// The problem is as gpu.h describes, and its pages hold kListBlockKeys keys.
void launch(const SelectProblem& problem, int multiprocessors, const Context& context);

}  // namespace foveal::gpu::paged::select
