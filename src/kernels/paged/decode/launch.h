#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/audit/log.h"

namespace foveal::gpu::paged::decode {

// Serves the requests that have at most `short_rows` rows, and the padding rows. The rows of q and
// of the output are aligned to 16 bytes.
void launch(const PagedProblem& problem, int short_rows, int multiprocessors, const audit::Log& log,
            const Context& context);

}  // namespace foveal::gpu::paged::decode
