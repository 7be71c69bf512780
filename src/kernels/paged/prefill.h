// Prefill without lists, by the dense kernel or the portable one.
#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/target.h"

namespace foveal::gpu::paged::prefill {

bool suits(const PagedProblem& problem);

// Serves the requests that have more than `short_rows` rows. Launch the decode kernel afterwards:
// if keys are split, their merge leaves arbitrary values in the rows that decode writes.
void launch(const PagedProblem& problem, int short_rows, const Target& target,
            const Context& context);

}  // namespace foveal::gpu::paged::prefill
