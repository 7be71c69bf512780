// Prefill with a list of blocks for each token, on Hopper.
#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::paged::listed {

bool suits(const PagedProblem& problem);

// Writes the rows of every request that has more than `short_rows` of them, and no other row.
void launch(const PagedProblem& problem, int short_rows, int multiprocessors,
            const Context& context);

}  // namespace foveal::gpu::paged::listed
